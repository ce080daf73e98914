"""Gives every value its memory, and proves that the workers cannot deadlock."""
