"""Kernels to machine code. What is here serves every target; each target has a package below."""
