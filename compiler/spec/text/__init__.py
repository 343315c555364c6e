"""Between the text of a spec and plain values."""
