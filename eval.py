"""`diffcanvas eval`, as a script."""

import sys

from diffcanvas import cli

if __name__ == "__main__":
    cli.main(["eval", *sys.argv[1:]])
