"""`python -m dropless COMMAND` is `dropless COMMAND`, for torchrun and other launchers."""

from dropless.cli import main

if __name__ == "__main__":
    main()
