"""JAX's arrays and functions on a Pumice device, against JAX's own CPU."""

import _thread
import functools
import gc
import os
import subprocess
import sys
import threading
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from jax.sharding import NamedSharding, PartitionSpec

import pumice
import pumice.jax
from xla.jax_cases import CASES, RANDOM, X, Y

pytestmark = [pytest.mark.devices("cpu", "vulkan"), pytest.mark.usefixtures("jax_device")]

ORDINARY = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128"
)
SMALL = "int2 int4 uint2 uint4 float4_e2m1fn float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"


def assert_as_on_the_cpu(function, *arguments, tolerance=2e-5):
    got = function(*arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = function(*arguments)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for index, (ours, theirs) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True)):
        assert (ours.device.platform, theirs.device.platform) == ("pumice", "cpu")
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {index}"
        ours, theirs = (np.asarray(each).astype(np.complex128) for each in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"result {index}")


@pytest.mark.parametrize("name", [*CASES, *RANDOM])
def test_operators_match(name, device):
    if device != "cpu" and zlib.crc32(name.encode()) % 4:
        pytest.skip("the reader's own tests run every case on every device")
    function, *arguments = {**CASES, **RANDOM}[name]
    assert_as_on_the_cpu(jax.jit(function), *arguments, tolerance=0 if name in RANDOM else 2e-5)


def test_eager_operations_run_on_the_device(jax_device, device):
    assert jax.devices() == [jax_device]
    assert (jax_device.platform, jax_device.device_kind) == ("pumice", pumice.get_device(device).info["name"])
    assert_as_on_the_cpu(lambda: jnp.sort(jnp.sin(jnp.arange(12.0)).reshape(3, 4).at[1].set(2) @ jnp.asarray(X))[::-1])
    assert float(jnp.ones(()) + 2) == 3


@pytest.mark.parametrize("name", f"{ORDINARY} {SMALL}".split())
def test_every_element_type_goes_there_and_back(name):
    def work(x):
        turned = jnp.concatenate([x.T, jnp.ones_like(x.T)])[::-1]
        wide = jnp.asarray([-20, -1.6, 0.3, 0.6, 2.5, 7, 1000], jnp.float32)
        converted = (jnp.abs(wide) if name.endswith("fnu") else wide).astype(x.dtype)
        return turned, x * x, x == x[0], converted, jnp.real(x.astype(jnp.complex64)), jax.lax.max(x, x[::-1])

    with jax.enable_x64():
        x = np.array([[1, 0.5, 1], [0.25, 1.5, 1.75]]).astype(getattr(jnp, name))
        assert np.asarray(jax.device_put(x)).tobytes() == x.tobytes()
        assert_as_on_the_cpu(jax.jit(work), x, tolerance=0)


def test_an_element_type_that_pumice_lacks_is_refused():
    with pytest.raises(JaxRuntimeError, match="no such element type"):
        jax.device_put(np.ones(2, jnp.float8_e3m4))


def test_complex_arrays_stay_on_the_device():
    assert_as_on_the_cpu(lambda: jnp.fft.ifft(jnp.fft.fft(jnp.asarray(X + 1j * Y)) * (1 - 2j)).conj()[1:, ::2])
    assert complex(jnp.asarray(2j) * 3j) == -6


def test_typed_keys_give_the_same_bits():
    def draw():
        keys = jax.random.split(jax.random.key(7), 3)
        return jax.random.key_data(keys), jax.random.bits(keys[1], (5,)), jax.random.permutation(keys[2], 9)

    assert_as_on_the_cpu(draw, tolerance=0)


def test_empty_arrays_and_programs():
    def work(x):
        return x * 2, x.sum(0), jnp.concatenate([x, jnp.ones((2, 3))]), x.T @ x, x * 1j, jnp.zeros((4, 0), bool)

    assert_as_on_the_cpu(jax.jit(work), np.ones((0, 3), np.float32))
    assert jax.jit(lambda x: None)(X) is None


def test_host_arrays_may_have_any_strides():
    whole = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    views = (
        whole.T,
        whole[::-1, 1::2, ::-3],
        whole[:, 2:3],
        np.broadcast_to(whole[0, 0], (3, 6)),
        (whole * 1j)[..., 1],
    )
    for view in views:
        np.testing.assert_array_equal(jax.device_put(view), view)
    on_device = jax.device_put(whole)
    whole[:] = 0
    assert on_device[3, 4, 5] == 119


def test_arrays_move_to_and_from_the_cpu(jax_device):
    cpu = jax.devices("cpu")[0]
    there = jax.device_put(jnp.asarray(X) * 2, cpu)
    back = jax.device_put(there + 1, jax_device)
    assert (there.device, back.device) == (cpu, jax_device)
    np.testing.assert_array_equal(back, X * 2 + 1)


def test_donated_parameters_are_updated_in_place(jax_device):
    step = jax.jit(lambda weights, rate: weights - rate * weights, donate_argnums=0)
    weights = first = jnp.ones((512, 512))
    copy = jax.device_put(first, may_alias=False)
    weights = step(weights, 0.5).block_until_ready()
    allocated = jax_device.memory_stats()["pool_bytes"]
    for _ in range(4):
        weights = step(weights, 0.5).block_until_ready()
    assert jax_device.memory_stats()["pool_bytes"] < allocated + weights.nbytes
    assert (weights[7, 7], copy[7, 7]) == (1 / 32, 1)
    assert first.is_deleted()
    for use in (np.asarray, jnp.sum, lambda array: step(array, 0.5)):
        with pytest.raises((RuntimeError, ValueError), match="deleted"):
            use(first)


@pytest.mark.devices("vulkan")
def test_a_call_returns_before_its_work_ends(device):
    power = jax.jit(lambda x: functools.reduce(lambda y, _: jnp.tanh(y @ x), range(8), x))
    x = jnp.eye(384 if pumice.get_device(device).info["type"] == "software" else 4096)
    for _ in range(2):  # the first is measured, to stay clear of the watchdog
        expected = np.asarray(power(x))
    result = power(x)
    later = jax.device_put(X)
    assert not result.is_ready()
    result.copy_to_host_async()
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(later, X)


def test_memory_is_counted_and_shared_with_the_rest_of_pumice(jax_device, device):
    gc.collect()
    before = jax_device.memory_stats()["bytes_in_use"]
    array = jax.device_put(np.ones(1 << 20, np.float32)).block_until_ready()
    stats = jax_device.memory_stats()
    assert before + array.nbytes <= stats["bytes_in_use"] <= stats["peak_bytes_in_use"] <= stats["bytes_limit"]
    assert pumice.get_device(device).memory_stats()["live_bytes"] == stats["bytes_in_use"]
    array.delete()
    assert jax_device.memory_stats()["bytes_in_use"] == before


def test_errors_are_jax_errors_and_leave_the_device_usable():
    with pytest.raises(JaxRuntimeError, match=r"UNIMPLEMENTED.*@no_such_kernel"):
        jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct((), np.float32))(X)
    with pytest.raises(JaxRuntimeError, match=r"UNIMPLEMENTED.*elements"):
        jnp.zeros((1 << 20, 1 << 20))
    assert jnp.asarray(X).sum() == pytest.approx(X.sum(), 1e-5)


def test_programs_for_a_mesh_run_on_the_one_device():
    def work(x):
        mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,), devices=list(jnp.ones(1).devices()))
        rows = PartitionSpec("rows")
        total = jax.shard_map(lambda x: jax.lax.psum(x, "rows"), mesh=mesh, in_specs=rows, out_specs=PartitionSpec())
        spread = jax.jit(lambda x: total(jax.lax.with_sharding_constraint(x * 2, NamedSharding(mesh, rows))))
        return jnp.asarray(np.asarray(spread(jax.device_put(x, NamedSharding(mesh, rows)))))

    assert_as_on_the_cpu(work, X)
    np.testing.assert_allclose(jax.pmap(lambda x: x - jax.lax.pmean(x.sum(), "i"), "i")(X[None])[0], X - X.sum(), 1e-5)


def test_threads_share_the_device():
    step, results = jax.jit(lambda x: x + 1), {}

    def count(start):
        x = jnp.full(3, start)
        for _ in range(50):
            x = jnp.asarray(np.asarray(step(x)))
        results[start] = int(x[0])

    threads = [threading.Thread(target=count, args=(start,)) for start in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {start: start + 50 for start in range(4)}


def test_a_signal_ends_an_endless_loop():
    count = jax.jit(lambda end: jax.lax.while_loop(lambda x: x != end, lambda x: x + 1, 0.0))
    assert count(3.0) == 3
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.5, _thread.interrupt_main).start()
        count(-1.0)
    assert count(4.0) == 4


def output_of(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"} | variables
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.devices("vulkan")
def test_running_out_of_memory_is_an_error(device):
    code = """if True:
        import jax
        try:
            arrays = [jax.numpy.full(1 << 21, i).block_until_ready() for i in range(8)]
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # the second from a function that has run before
            print(error, int(jax.numpy.ones(3).sum()))
    """
    output = output_of(code, JAX_PLATFORMS="pumice", PUMICE_DEFAULT_DEVICE=f"{device}?max_memory_bytes=20000000")
    assert output.startswith("RESOURCE_EXHAUSTED") and output.endswith(" 3\n")


@pytest.mark.devices("cpu")
def test_jax_is_as_it_was_until_the_device_is_asked_for():
    code = """if True:
        import jax, sys
        early = jax.numpy.arange(3) * 2
        print(jax.default_backend(), "pumice" in sys.modules, "jax_plugins.pumice" in sys.modules)
        import pumice.jax
        print(jax.default_backend(), pumice.jax.enable_device("cpu").platform, jax.default_backend())
        for result in (early * 2, jax.numpy.arange(3) * 2 + early):
            print(result.device.platform, result)
    """
    assert output_of(code) == "cpu False True\ncpu pumice pumice\n" + "pumice [0 4 8]\n" * 2


@pytest.mark.devices("cpu")
def test_the_device_cannot_change(jax_device):
    assert pumice.jax.enable_device() == pumice.jax.enable_device("cpu://0") == jax_device
    with pytest.raises(pumice.InputError, match="already has"):
        pumice.jax.enable_device("vulkan://0")
