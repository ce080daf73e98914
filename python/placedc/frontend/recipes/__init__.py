"""Traces the PyTorch code that initialises or converts weights, into recipes that a runtime can follow."""
