"""Attention over contiguous keys and values, and over paged caches."""
