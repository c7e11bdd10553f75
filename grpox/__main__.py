"""`python -m grpox`."""

import sys

from grpox.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
