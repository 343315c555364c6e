"""Linear layers whose weights are 8-bit or 4-bit integers, and stay so in memory."""
