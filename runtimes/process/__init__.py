"""Worker processes, and the memory and disk that a process may use."""
