"""Outputs that are text or maps, as a classifier's are. The library gives them as numbers."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pumice._errors import ModelError


@dataclass(frozen=True)
class Labels:
    """What the numbers of an output stand for."""

    of: Literal["elements", "columns"]
    """Each element is the position of its label, or else each row maps the labels to its columns."""
    values: tuple[int | str, ...]

    def apply(self, numbers: ArrayLike) -> NDArray[np.object_] | list[dict[int | str, Any]]:
        """An array of `str` objects, or a dict for each row, which is how `Model.run` gives the output."""
        array = np.asarray(numbers)
        try:
            if self.of == "elements":
                return self._table.take(array.ravel()).reshape(array.shape)
            # Each row's zip takes just its share of the scores. A comprehension over the rows takes twice as long.
            scores = iter(array.reshape(len(array) * len(self.values)).tolist())
            return list(map(dict, map(zip, repeat(self.values, len(array)), repeat(scores))))
        except (IndexError, TypeError, ValueError) as error:
            raise ModelError(f"an output does not suit its {len(self.values)} labels: {error}") from None

    @functools.cached_property
    def _table(self) -> NDArray[np.object_]:
        return np.array(self.values, object)
