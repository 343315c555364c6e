"""Ops on images and signals: convolutions, pools and resizing."""
