"""pumice.Array, and arrays as people pass them."""

import operator

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pumice
from small_models import A, identity

DTYPES = [*map(np.dtype, "?bhilBHILefd"), np.dtype(ml_dtypes.bfloat16)]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


AS_PASSED = {
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "Fortran order": np.asfortranarray,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "read-only": read_only,
    "unaligned": unaligned,
    "list": lambda x: x.tolist(),
    "tuple of rows": tuple,
    "objects": lambda x: x.astype(object),
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "int32": lambda x: x.astype(np.int32),
    "uint64": lambda x: x.astype(np.uint64),
    "nothing masked": np.ma.masked_array,
    "memoryview": memoryview,
    "DLPack": OnlyDLPack,
    "Array": lambda x: pumice.asarray(x, "cpu"),
    "Array of another type": lambda x: pumice.asarray(x.astype(np.int8), "cpu"),
}


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("form", AS_PASSED)
def test_an_array_as_people_pass_it_gives_the_same_result_as_a_clean_one(form, dtype):
    clean = A.astype(dtype)
    result = pumice.load(identity(dtype, [2, 3]), "cpu").run(AS_PASSED[form](clean))["y"]
    assert_array_equal(result, clean, strict=True)


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        (np.float32, 0.1, np.float32(0.1)),
        (np.float32, [1 / 3, np.inf, np.nan, 1e300], [np.float32(1 / 3), np.inf, np.nan, np.inf]),
        (np.float32, [2**70], [2.0**70]),
        (np.int64, [], []),
        (np.int64, [2**53 + 1, 1.0], [2**53 + 1, 1]),
        (np.int64, np.array([-(2.0**63)]), [-(2**63)]),
        (np.uint64, [2**64 - 1, 1], [2**64 - 1, 1]),
        (np.int32, [True, False], [1, 0]),
        (np.bool_, [1, 0], [True, False]),
    ],
)
def test_floats_round_and_integers_stay_exact(dtype, value, expected):
    result = pumice.load(identity(dtype), "cpu").run(value)["y"]
    assert_array_equal(result, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "value", "cause"),
    [
        (np.int64, [1, 2.5], "2.5 is not an integer"),
        (np.int64, np.float32(0.5), "0.5 is not an integer"),
        (np.int64, np.array([np.nan]), "nan is not an integer"),
        (np.int64, [np.inf], "inf is not an integer"),
        (np.int64, np.array([2.0**63]), "9223372036854775808 is out of range for i64"),
        (np.int64, np.array([2**63], np.uint64), "out of range for i64"),
        (np.int64, [2**70], "out of range for i64"),
        (np.int32, [2**31], "2147483648 is out of range for i32"),
        (np.uint8, [3, -1], "-1 is out of range for u8"),
        (np.bool_, [2], "2 is out of range for bool"),
        (np.float32, ["1.5"], "expected f32 elements, but got text"),
        (np.float32, [1j], "complex128"),
        (np.float32, None, "None"),
        (np.float32, {1.0}, "a set"),
        (np.float32, [[1, 2], [3]], "cannot be read as an array"),
        (np.float32, np.ma.masked_array([1.0, 2.0], [False, True]), "masked"),
    ],
)
def test_a_value_that_the_type_does_not_hold_is_refused(dtype, value, cause):
    with pytest.raises(pumice.InputError, match=f'input "x": .*{cause}'):
        pumice.load(identity(dtype), "cpu").run(x=value)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_and_rank_survives_the_trip_to_a_device(device, dtype):
    for host in (A.astype(dtype), np.ones((), dtype), np.ones((2, 0), dtype)):
        array = pumice.asarray(host, device)
        assert (array.shape, array.dtype, array.device) == (host.shape, dtype, pumice.get_device(device))
        assert_array_equal(array.wait().numpy(), host, strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_run_returns_every_type(dtype):
    result = pumice.load(identity(dtype, [2, 3]), "cpu").run(A.astype(dtype))["y"]
    assert_array_equal(result, A.astype(dtype), strict=True)


@pytest.mark.parametrize("read", [pumice.Array.numpy, np.asarray, np.array, np.from_dlpack])
def test_an_array_never_changes(device, read):
    source = A.copy()
    array = pumice.asarray(source, device)
    source[...] = 0
    read(array)[...] = 0
    assert_array_equal(read(array), A)


@pytest.mark.parametrize("view", [np.asarray, np.from_dlpack])
def test_only_an_array_on_the_cpu_is_read_without_a_copy(device, view):
    array = pumice.asarray(A, device)
    if device == "cpu":
        assert np.shares_memory(view(array, copy=False), view(array, copy=False))
        assert not view(array, copy=False).flags.writeable
    else:
        with pytest.raises((ValueError, BufferError), match="without a copy"):
            view(array, copy=False)


def test_asarray_moves_an_array_only_when_it_has_to(device):
    array = pumice.asarray(A, device)
    assert pumice.asarray(array) is array
    assert pumice.asarray(array, device) is array
    assert_array_equal(pumice.asarray(array, "cpu://?threads=1").numpy(), A)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_tensors_go_in_and_come_out(dtype):
    import torch

    tensor = torch.tensor(A, dtype=getattr(torch, dtype), requires_grad=True).T
    assert torch.equal(torch.from_dlpack(pumice.asarray(tensor, "cpu")), tensor)
    assert_array_equal(pumice.load(identity(np.float32), "cpu").run(tensor)["y"], A.T)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_part_of_an_array_is_numpys(device, dtype):
    host = np.arange(3 * 50 * 70).astype(dtype).reshape(3, 50, 70)
    array, s = pumice.asarray(host, device), np.s_
    for index in (s[1], s[:, -1], s[..., 3], s[::-1, None, 2:9:3], s[0, 0, 0], s[5:], s[:, :, ::-1], s[()], s[:99:99]):
        assert array[index].device == array.device
        np.testing.assert_array_equal(array[index].numpy(), host[index], strict=True)


def test_a_long_chain_of_parts_can_be_read():
    array = pumice.asarray(A, "cpu")
    for _ in range(100_001):
        array = array[::-1]
    assert_array_equal(array.numpy(), A[::-1])


@pytest.mark.parametrize("index", [2, (0, 0), (..., ...), [0], True, 0.0])
def test_an_index_that_does_not_fit_is_refused(index):
    with pytest.raises(IndexError):
        pumice.asarray([1, 2], "cpu")[index]


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
def test_comparisons_are_elementwise(compare):
    array = pumice.asarray(A, "cpu")
    for other in (2, np.float32(2), [3, 2, 1], A[::-1], array[::-1]):
        assert_array_equal(compare(array, other), compare(A, np.asarray(other)), strict=True)
        assert_array_equal(compare(other, array), compare(np.asarray(other), A), strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_array_of_one_element_is_a_number(dtype):
    for shape in ((), (1, 1)):
        zero, one = (pumice.asarray(np.full(shape, value, dtype), "cpu") for value in (0, 1))
        assert (bool(zero), bool(one), int(one), float(one), f"{one:.2f}") == (False, True, 1, 1.0, "1.00")
        assert type(one.item()) is type(np.ones((), dtype).item())


def test_an_array_is_a_sequence_of_its_rows():
    array = pumice.asarray([[4, 1], [2, 3]], "cpu")
    assert (len(array), 3 in array, 5 in array) == (2, True, False)
    assert [f"{row[0]}" for row in array] == ["4", "2"]
    assert "abc"[array[0, 1]] == "b"


@pytest.mark.parametrize(
    ("value", "use"),
    [
        *(([1, 2], use) for use in (bool, int, float, pumice.Array.item, "{:d}".format, operator.index)),
        *((1.5, use) for use in (len, list, hash, operator.index)),
        ([], bool),
    ],
)
def test_a_use_that_has_no_one_meaning_is_refused(value, use):
    with pytest.raises((TypeError, ValueError)):
        use(pumice.asarray(value, "cpu"))
