"""Finds the inputs of a run in a vendor's dump, and gives its tensors one row for each token."""
