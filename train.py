"""`diffcanvas train`, as a script."""

import sys

from diffcanvas import cli

if __name__ == "__main__":
    cli.main(["train", *sys.argv[1:]])
