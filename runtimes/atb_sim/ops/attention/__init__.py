"""ATB's attention kernels, with Rope and the paged KV cache."""
