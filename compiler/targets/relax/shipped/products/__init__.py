"""Matrix products on register tiles, and the linear layers and matmul that use them."""
