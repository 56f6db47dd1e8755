"""Tells libraries of the device, where they choose among a fixed list of devices.

None is imported for that. Each is adapted when both it and the device are there, whichever comes first.
"""

from pumice.torch._libraries import hugging_face, lightning
from pumice.torch._libraries.patching import when_imported


def adapt_libraries() -> None:
    when_imported({**hugging_face.ADAPTERS, **lightning.ADAPTERS})
