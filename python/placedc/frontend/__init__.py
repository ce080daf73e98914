"""From a PyTorch model to functions of the placed dialect."""
