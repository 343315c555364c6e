"""What an op is, and the parts that its definition is made of."""
