"""Gives every value a placement."""
