"""Writes the TIR of one kernel: loops for a CPU, or compute stages for a GPU."""
