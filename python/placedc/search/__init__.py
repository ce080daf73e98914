"""The cost model, and the search for the layouts that it finds fastest."""
