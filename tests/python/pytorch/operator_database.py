"""Compares the device with the CPU on PyTorch's own operator database, in f32.

As a program it prints a line for each entry, or for those that are named, and the totals.
"""

import collections
import random
import sys
import warnings
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import pumice.torch
from pumice.torch import _tensors

ENTRIES = {entry.full_name: entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")}

REASONS = {
    "its elements are undefined": "empty empty_like empty_permuted empty_strided new_empty new_empty_strided",
    "the device has no sparse tensors": "sparse.mm.reduce sparse.sampled_addmm to_sparse",
    "it runs only on CUDA": """
        jiterator_2inputs_2outputs jiterator_4inputs_with_extra_args jiterator_binary jiterator_binary_return_by_ref
        jiterator_unary
    """,
}
LISTED = {name: reason for reason, names in REASONS.items() for name in names.split()}


def to_device(value):
    """With the same strides, and as much of a storage around it."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_conj():
        everything = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
        return everything.to("pumice").as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, torch.Tensor):
        return value.to("pumice")
    return "pumice" if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def on_host(results):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), results)


def compare(entry, sample):
    """Tells whether the device drew random numbers. Those are not the CPU's, so then only the shapes must match."""
    args, kwargs = pytree.tree_map(to_device, ((sample.input, *sample.args), sample.kwargs))
    if entry.name == "tensor_split":  # which wants its indices on the CPU
        args = (args[0], *sample.args)
    expected = entry(sample.input, *sample.args, **sample.kwargs)
    torch.manual_seed(42)  # as the entries that draw do themselves
    with mock.patch.object(_tensors, "random_keys", wraps=_tensors.random_keys) as drawing:
        results = on_host(entry(*args, **kwargs))
    if drawing.called:
        torch.testing.assert_close(
            *(pytree.tree_map_only(torch.Tensor, torch.zeros_like, x) for x in (results, expected))
        )
        return True
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    if torch.is_tensor(sample.input):
        torch.testing.assert_close(args[0].cpu(), sample.input, equal_nan=True)
    return False


def check(name, most_samples=None):
    """Raises where the two differ, and else tells how the device ran the entry."""
    entry, before, is_random = ENTRIES[name], pumice.torch.metrics()["fallbacks"], False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = list(entry.sample_inputs("cpu", torch.float32))
        if most_samples and len(samples) > most_samples:
            samples = random.Random(name).sample(samples, most_samples)
        for sample in samples:
            try:
                is_random |= compare(entry, sample)
            except Exception as error:
                raise AssertionError(f"{name}: {error!r:.300} for {sample.summary():.400}") from error
    return "random" if is_random else "lowered" if pumice.torch.metrics()["fallbacks"] == before else "fallback"


def main(uri, *names):
    pumice.torch.enable_device(uri)
    totals = collections.Counter()
    for name in names or ENTRIES:
        try:
            outcome, detail = ("listed", f"{name}: {LISTED[name]}") if name in LISTED else (check(name), name)
        except AssertionError as error:
            outcome, detail = "FAILED", error
        totals[outcome] += 1
        print(outcome, detail, flush=True)
    print(dict(totals))
    return totals


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:])["FAILED"] > 0)
