"""The tensors that a run starts from: the user's own, or sampled ones."""
