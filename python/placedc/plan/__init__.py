"""The plan: what the compiler writes and the runtime reads. Needs neither torch nor MLIR."""
