"""Records kernel calls as a Relax module, compiles the module, and loads the compiled library."""
