"""Compares the device with the CPU on PyTorch's own operator database, in f32.

As a program it prints a line for each entry, or for those that are named. It ends with those that fail or fall back,
and the totals.
"""

import argparse
import collections
import multiprocessing
import random
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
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
# Their vectors are defined only up to sign. Each sample says what of them to compare, as in PyTorch's test_compare_cpu.
UP_TO_SIGN = ("linalg.eigh", "linalg.svd", "svd")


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
    if entry.name in UP_TO_SIGN:
        results, expected = map(sample.output_process_fn_grad, (results, expected))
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
        # Where PyTorch has CUDA, some samples ask for their result there.
        samples = [it for it in entry.sample_inputs("cpu", torch.float32) if "cuda" not in it.summary()]
        if most_samples and len(samples) > most_samples:
            samples = random.Random(name).sample(samples, most_samples)
        for sample in samples:
            try:
                is_random |= compare(entry, sample)
            except Exception as error:
                raise AssertionError(f"{name}: {error!r:.300} for {sample.summary():.400}") from error
    return "random" if is_random else "lowered" if pumice.torch.metrics()["fallbacks"] == before else "fallback"


def outcome_of(name, most_samples=None):
    """How the entry ran, and a line about it."""
    if name in LISTED:
        return "listed", f"{name}: {LISTED[name]}"
    before = collections.Counter(pumice.torch.metrics()["fallbacks"])
    try:
        outcome = check(name, most_samples)
    except AssertionError as error:
        return "FAILED", str(error)
    on_cpu = collections.Counter(pumice.torch.metrics()["fallbacks"]) - before
    return outcome, f"{name}: {', '.join(on_cpu)}" if on_cpu else name


def prepare_process(uri):
    torch.set_num_threads(1)
    pumice.torch.enable_device(uri)


def outcomes_in_processes(uri, names, most_samples, jobs):
    """Each thread has a process of its own, so that a crash costs only the entry that caused it."""
    own = threading.local()

    def run(name):
        if getattr(own, "process", None) is None:
            own.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process, (uri,))
        try:
            return own.process.submit(outcome_of, name, most_samples).result()
        except BrokenProcessPool:
            own.process = None
            return "FAILED", f"{name}: its process crashed"

    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(run, names)


def main(uri, names=(), most_samples=None, jobs=1):
    names = names or list(ENTRIES)
    if jobs > 1:
        outcomes = outcomes_in_processes(uri, names, most_samples, jobs)
    else:
        pumice.torch.enable_device(uri)
        outcomes = (outcome_of(name, most_samples) for name in names)
    lines = collections.defaultdict(list)
    for outcome, line in outcomes:
        lines[outcome].append(line)
        print(outcome, line, flush=True)
    for outcome in ("fallback", "FAILED"):
        print(f"\n{len(lines[outcome])} {outcome}", *lines[outcome], sep="\n  ")
    totals = collections.Counter({outcome: len(found) for outcome, found in lines.items()})
    print(dict(totals))
    return totals


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uri")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", dest="most_samples", type=int, help="at most so many for each entry")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    sys.exit(main(**vars(parser.parse_args()))["FAILED"] > 0)
