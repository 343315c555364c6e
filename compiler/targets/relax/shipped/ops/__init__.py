"""The ops that need no matrix product."""
