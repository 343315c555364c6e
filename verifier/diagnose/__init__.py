"""What goes beyond a verdict: advice on precision, the audit, and the smallest spec that fails."""
