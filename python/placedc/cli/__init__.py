"""The commands `placedc` and `placedc-opt`, one subcommand a file."""
