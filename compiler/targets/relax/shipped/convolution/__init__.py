"""Two-dimensional convolution, with one file for each method that uses register tiles."""
