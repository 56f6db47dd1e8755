"""The one table that lowers ATen's operators to the builder, and PyTorch's decompositions for the rest."""

from pumice.torch._lowering import (  # noqa: F401 (each fills the table)
    attention,
    boxes,
    complex_numbers,
    convolution,
    creation,
    ctc,
    distributions,
    elementwise,
    experts,
    fourier,
    histograms,
    indexing,
    linalg,
    matmul,
    normalization,
    pooling,
    recurrent,
    reductions,
    resizing,
    selection,
    shapes,
    special,
)
from pumice.torch._lowering.apply import Result, apply, bind, can_lower
from pumice.torch._lowering.decompositions import decompositions
from pumice.torch._lowering.table import LOWERINGS, Site, Trait, takes_numbers, traits

__all__ = [
    "LOWERINGS",
    "Result",
    "Site",
    "Trait",
    "apply",
    "bind",
    "can_lower",
    "decompositions",
    "takes_numbers",
    "traits",
]
