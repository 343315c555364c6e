"""The operations that make or multiply integers."""
