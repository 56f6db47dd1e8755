"""These tests need JAX. `./dev test --all` runs them under each of its versions, beside its libraries."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("jax") else ["test_*.py"]


@pytest.fixture(scope="session")
def enabled():
    return []


@pytest.fixture
def jax_device(device, enabled):
    """Makes the test's device JAX's default. A process has only one at a time, so JAX starts afresh for another."""
    import jax.extend

    import pumice.jax

    if enabled != [device]:
        jax.effects_barrier()
        jax.extend.backend.clear_backends()
        enabled[:] = [device]
    return pumice.jax.enable_device(device)
