"""Builds a graph for a target and runs it, within the memory and the disk that are free."""
