"""What goes beyond a verdict: the audit, and the smallest spec that fails."""
