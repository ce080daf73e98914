"""Runs a plan with one process for each rank. Only `pc.load(..., comm=...)` imports this, and with it mpi4py."""
