"""Rewrites of the model as it was captured, before anything is placed."""
