"""The passes, one a file. `pipeline` lists them in order."""
