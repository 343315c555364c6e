"""One runtime for each target, in a module that has the target's name."""
