"""What the targets share to write Python source."""
