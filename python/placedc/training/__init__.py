"""Builds a training step: the forward pass, its gradient and the optimizer's update, as one function."""
