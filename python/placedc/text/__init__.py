"""Text generation from a plan. Like the runtime, it imports neither torch nor MLIR, nor transformers."""
