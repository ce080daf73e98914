"""Captures what a model does, by running its own code on tensors that have no data."""
