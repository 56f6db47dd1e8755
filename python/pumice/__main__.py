"""Starts the `pumice` command, a C++ program that is installed inside the package. Two subcommands are in Python."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from pumice import _native


def _run_text_command() -> int | str:
    try:
        from pumice.text import _command

        return _command.main(sys.argv[1:])
    except ModuleNotFoundError as error:
        return f"Error: {error}"


def main() -> None:
    if sys.argv[1:2] in (["chat"], ["serve"]):
        sys.exit(_run_text_command())
    command = Path(_native.__file__).parent / "bin/pumice"
    if sys.platform == "win32":
        # A process cannot become another there. Ctrl-C reaches both, and this one only waits for the command's end.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call([command.with_suffix(".exe"), *sys.argv[1:]]))
    else:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the command would inherit
        os.execv(command, ["pumice", *sys.argv[1:]])


if __name__ == "__main__":
    main()
