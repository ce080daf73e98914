"""Repeats the program over microbatches, and orders its ops."""
