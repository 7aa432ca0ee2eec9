"""`python -m kvcomp` is the `kvcomp` command."""

import sys

from kvcomp.evaluation.cli import main

if __name__ == "__main__":
    sys.exit(main())
