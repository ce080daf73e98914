"""Turns the global program into the kernels and exchanges that each worker runs."""
