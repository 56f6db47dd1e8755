"""Says how to get the packages that this one stands on."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'language models need the package {error.name}, which comes with: pip install "pumice[text]"'
        raise ModuleNotFoundError(message, name=error.name) from None
