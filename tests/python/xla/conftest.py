"""These tests need TensorFlow and JAX. `./dev test` runs them by themselves, with the package set that has both."""

import importlib.util
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
collect_ignore_glob = [] if importlib.util.find_spec("tensorflow") else ["test_*.py"]
