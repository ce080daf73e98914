"""Loads and runs plans. Imports neither torch nor MLIR, and needs no compiled part of this package."""
