"""Ops on images and signals: convolutions, pools, padding and resizing."""
