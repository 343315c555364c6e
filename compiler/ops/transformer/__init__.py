"""Attention, rotary position embedding and the paged KV cache."""
