"""``python -m tensormatch``."""

import sys

from tensormatch.cli import main

if __name__ == "__main__":
    sys.exit(main())
