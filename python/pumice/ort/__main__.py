"""Runs a Python program with Pumice in ONNX Runtime's place."""

import argparse
import importlib.util
import os
import runpy
import sys

from pumice.ort import install


def main() -> None:
    parser = argparse.ArgumentParser("python -m pumice.ort", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as with `python -m`")
    parser.add_argument("command", nargs=argparse.PARSER, metavar="PROGRAM", help="a script, and then its arguments")
    options = parser.parse_args()
    sys.argv[:] = options.command
    program = sys.argv[0]

    if not options.is_module and not getattr(sys.flags, "safe_path", False):
        # `python -m` has put the working folder where a script expects its own.
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    install()
    if options.is_module:
        if importlib.util.find_spec(program.partition(".")[0]) is None:
            parser.error(f"there is no module named {program!r}")
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    elif os.path.exists(program):
        runpy.run_path(program, run_name="__main__")
    else:
        parser.error(f"there is no file named {program!r}")


if __name__ == "__main__":
    main()
