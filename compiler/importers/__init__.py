"""Turns a model of another framework into a spec."""
