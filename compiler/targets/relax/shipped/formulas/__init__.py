"""Formulas, which define a tensor element by element, and the sizes, types and functions that they are made of."""
