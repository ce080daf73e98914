"""The passes, one a file, in a folder for each phase. `phases` lists them in order."""
