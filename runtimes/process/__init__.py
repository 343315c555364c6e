"""Child processes and workers, which know no particular job, and the memory and disk that a process may use."""
