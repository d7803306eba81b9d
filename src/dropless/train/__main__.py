"""`python -m dropless.train ARGS` is `dropless train ARGS`, for torchrun and other launchers."""

import sys

from dropless.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
