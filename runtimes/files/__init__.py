"""Reads and writes files of named tensors."""
