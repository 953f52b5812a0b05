"""`diffcanvas launch`, as a script."""

import sys

from diffcanvas import cli

if __name__ == "__main__":
    cli.main(["launch", *sys.argv[1:]])
