"""The translations that several formats share, for ops on which they differ only in their conventions."""
