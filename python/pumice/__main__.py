"""Starts the `pumice` command, a C++ program that is installed inside the package."""

import os
import signal
import sys
from pathlib import Path

from pumice import _native


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the command would inherit
    os.execv(Path(_native.__file__).parent / "bin/pumice", ["pumice", *sys.argv[1:]])


if __name__ == "__main__":
    main()
