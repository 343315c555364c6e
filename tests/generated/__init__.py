"""What `make generated` writes: two pages of the manual, the lists of refused cases, and stored specs of new ops."""

STALE = "run `make generated`, and read the diff"
"""What a test says when one of those is out of date."""
