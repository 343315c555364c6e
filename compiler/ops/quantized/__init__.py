"""The ops of quantised models."""
