"""Turns a translated graph into a spec that a person would maintain."""
