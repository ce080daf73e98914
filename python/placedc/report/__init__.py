"""A plan as text or as a web page. Needs neither torch nor MLIR."""
