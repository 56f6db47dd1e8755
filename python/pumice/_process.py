"""Loads the bindings, and tells them what they must know of this process. It is imported before all else."""

import importlib
import os
import sys
import threading

if sys.platform == "win32":
    # A DLL has no search path of its own, and the library lies beside the command.
    with os.add_dll_directory(os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin")):
        importlib.import_module("pumice._native")

from pumice import _native

_native.note_main_thread(threading.main_thread().ident or 0)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _native.note_main_thread(threading.get_ident()))
