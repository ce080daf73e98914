"""What `pack-tokens` is made of."""
