"""The weights and the states of a loaded plan: replacing, saving and restoring them."""
