"""What the kernel generators of all targets share."""
