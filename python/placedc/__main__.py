"""`python -m placedc` is the `placedc` command, and works from a source tree."""

import sys

from placedc.cli.main import main

sys.exit(main())
