"""`graphc selftest`: runs the ops' own cases on an Ascend device, and writes one file about them."""
