"""Decides whether tensors are right, names the cause when they are not, and advises on precision."""
