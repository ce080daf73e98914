"""Runs plans that have cuda workers. Only loading such a plan imports this, and with it NVIDIA's libraries."""
