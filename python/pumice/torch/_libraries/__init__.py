"""Tells libraries of the device, where they choose among a fixed list of devices.

None is imported for that. Each is adapted when both it and the device are there, whichever comes first.
"""

from typing import Any

from pumice.torch._libraries import hugging_face, lightning
from pumice.torch._libraries.patching import when_imported


def _hide_from_dynamo(dynamo: Any) -> None:
    """At a graph break, Dynamo would take the device's kernels for the user's code, and compile them."""
    dynamo.trace_rules.add("pumice")


def adapt_libraries() -> None:
    when_imported({"torch._dynamo": _hide_from_dynamo, **hugging_face.ADAPTERS, **lightning.ADAPTERS})
