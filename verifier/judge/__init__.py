"""Decides whether tensors are right, and names the cause when they are not."""
