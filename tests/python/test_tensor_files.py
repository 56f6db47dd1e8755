"""The command's .npy, .npz and .pb files, against NumPy's and ONNX's."""

import io
import struct
import warnings
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from small_models import ARITHMETIC, A, B, command, identity

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def saved(array, save=np.save, **options):
    file = io.BytesIO()
    save(file, array, **options)
    return file.getvalue()


def zipped(contents, method=zipfile.ZIP_STORED, comment=b""):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr("x.npy", contents)
        archive.comment = comment
    return file.getvalue()


@pytest.fixture
def pass_through(tmp_path):
    """Gives a file to a model that copies its input. Returns the output, or with status=1 the error message."""

    def run(contents, dtype, status=0, output="out.npy", name="input"):
        (tmp_path / "model.onnx").write_bytes(identity(dtype))
        (tmp_path / name).write_bytes(contents)
        line = f"run model.onnx --device cpu --input {name} --output {output}"
        message = command(*line.split(), status=status, cwd=tmp_path)
        return message if status else np.load(tmp_path / output)

    return run


FORMS = {
    "Fortran order": saved(np.asfortranarray(X)),
    "big-endian": saved(X.astype(">f4")),
    "big-endian float64 in Fortran order": saved(np.asfortranarray(X.astype(">f8"))),
    "int32": saved(X.astype(np.int32)),
    "uint8": saved(X.astype(np.uint8)),
    "float16": saved(X.astype(np.float16)),
    "version 2": saved(X, np.lib.format.write_array, version=(2, 0)),
    "version 3": saved(X, np.lib.format.write_array, version=(3, 0)),
    "from Python 2": saved(X).replace(b"(2, 3, 4), }   ", b"(2L, 3L, 4L), }"),
    "npz": saved(X, np.savez),
    "compressed npz": saved(X, np.savez_compressed),
    "zipped with a comment": zipped(saved(X), zipfile.ZIP_DEFLATED, b"sample"),
}


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_same_result_as_a_clean_one(pass_through, form, dtype):
    assert_array_equal(pass_through(FORMS[form], dtype), X.astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
def test_every_type_is_read_and_written(pass_through, dtype):
    assert_array_equal(pass_through(saved(X.astype(dtype)), dtype), X.astype(dtype), strict=True)


@pytest.mark.parametrize("shape", [(), (5,), (0,), (3, 0, 2)])
def test_every_rank_is_read_and_written(pass_through, shape):
    array = np.ones(shape, np.float32)
    assert_array_equal(pass_through(saved(array, np.savez_compressed), np.float32), array, strict=True)


def test_bf16_is_written_as_f32(pass_through):
    expected = (X / 7).astype(ml_dtypes.bfloat16).astype(np.float32)
    assert_array_equal(pass_through(saved(X / 7), ml_dtypes.bfloat16), expected, strict=True)


def test_a_written_archive_is_sound_and_can_be_read_again(pass_through, tmp_path):
    with pass_through(saved(X), np.float32, output="out.npz") as results:
        assert results.zip.testzip() is None
    (tmp_path / "model.onnx").write_bytes(identity(np.float32))
    command("run", "model.onnx", "--input", "x=out.npz", "--output", "again.npy", cwd=tmp_path)
    assert_array_equal(np.load(tmp_path / "again.npy"), X)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        (b"dense/bias:0", "dense/bias:0"),
        (b"x:0", "x:0"),
        ("50% é..".encode(), "50% é.."),
        (b"../../up", "..%2F..%2Fup"),
        (b"a/../../up", "a%2F..%2F..%2Fup"),
        (b"/layer/Conv_0", "%2Flayer%2FConv_0"),
        (b"C:/up", "C%3A%2Fup"),
        (b"..\\up", "..%5Cup"),
        (b"a\0b", "a%00b"),
        (b"caf\xe9", "caf%E9"),
    ],
)
def test_a_name_in_an_archive_is_text_that_stays_in_its_folder(tmp_path, name, stored):
    def run(*options, **port):
        model = identity(np.float32, **dict.fromkeys(port, "@" * len(name))).replace(b"@" * len(name), name)
        (tmp_path / "m.onnx").write_bytes(model)
        command("run", "m.onnx", "--device", "cpu", "--json", *options, cwd=tmp_path)

    np.save(tmp_path / "x.npy", X)
    run("--input", "x.npy", "--output", "out.npz", output_name=True)
    with np.load(tmp_path / "out.npz") as results:
        assert results.files == [stored]
    run("--input", "out.npz", "--output", "again.npy", input_name=True)
    assert_array_equal(np.load(tmp_path / "again.npy"), X)


def with_members(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a name that repeats
        for name in names:
            archive.writestr(name, saved(X))
    return file.getvalue()


def with_directory_field(archive, entry, offset, value):
    """Sets a field of 32 bits in the first (0) or the last (-1) entry of the directory."""
    start = (archive.rindex if entry else archive.index)(b"PK\1\2") + offset
    return archive[:start] + struct.pack("<I", value) + archive[start + 4 :]


BAD_FILES = {
    "a name twice": (with_members("x.npy", "x.npy"), 'two arrays named "x"'),
    "a name with and without its ending": (with_members("x.npy", "x"), 'two arrays named "x"'),
    "one member listed twice": (with_directory_field(with_members("a", "b"), -1, 42, 0), "overlaps"),
    "a member that holds the next": (with_directory_field(with_members("a", "b"), 0, 20, 250), "overlaps"),
    "empty": (b"", "neither a .npy nor a .npz"),
    "text": (b"1,2,3\n", "neither a .npy nor a .npz"),
    "cut header": (saved(X)[:40], "cut short"),
    "cut data": (saved(X)[:-1], "cut short"),
    "two arrays": (saved(X) * 2, "numpy.savez"),
    "huge shape": (saved(X).replace(b"(2, 3, 4), }" + b" " * 18, b"(4294967296, 4294967296, 4), }"), "too large"),
    "negative size": (saved(X).replace(b"(2, 3,", b"(2,-3,"), "no valid shape"),
    "strings": (saved(np.array(["a"])), "text"),
    "objects": (saved(np.array([{}])), "pickled"),
    "complex": (saved(X + 1j), "complex"),
    "records": (saved(np.zeros(2, "f4,i4")), "records"),
    "bf16": (saved(X.astype(ml_dtypes.bfloat16)), "save them as float32"),
    "cut archive": (saved(X, np.savez)[:-30], "cut short"),
    "changed archive": (saved(X, np.savez).replace(np.float32(5).tobytes(), b"oops"), "checksum"),
    "archive of something else": (zipped(b"words"), "not in NumPy's format"),
    "bzip2 archive": (zipped(saved(X), zipfile.ZIP_BZIP2), "method 12"),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(pass_through, fault):
    contents, cause = BAD_FILES[fault]
    message = pass_through(contents, np.float32, status=1)
    assert message.startswith('InputError: cannot read "input": ')
    assert cause in message


@pytest.mark.parametrize(
    ("array", "dtype", "cause"),
    [
        (np.array([np.nan]), np.int32, "nan is not an integer"),
        (np.array([2.0**63]), np.int64, "out of range for i64"),
        (np.array([2**63], np.uint64), np.int64, "9223372036854775808 is out of range for i64"),
        (np.array([-1]), np.uint64, "-1 is out of range for u64"),
        (np.array([128]), np.int8, "128 is out of range for i8, which holds -128 to 127"),
        (np.array([2.0]), np.bool_, "2 is out of range for bool"),
    ],
)
def test_a_value_that_the_type_does_not_hold_is_refused(pass_through, array, dtype, cause):
    assert cause in pass_through(saved(array), dtype, status=1)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize(("name", "raw"), [("x", True), ("", False), ("stale", True)])
def test_a_pb_file_gives_the_same_result_as_its_array(pass_through, dtype, name, raw):
    array = X.astype(dtype)
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.helper.make_tensor(name, code, array.shape, array.tobytes() if raw else array.flatten(), raw)
    assert_array_equal(pass_through(tensor.SerializeToString(), dtype, name="entrée.pb"), array, strict=True)


def test_a_fraction_of_a_small_type_is_not_cut_to_an_integer(pass_through):
    tensor = onnx.TensorProto(data_type=onnx.TensorProto.FLOAT8E4M3FN, dims=[1], raw_data=b"\x30")
    assert "0.5 is not an integer" in pass_through(tensor.SerializeToString(), "int32", status=1, name="x.pb")


def test_pb_files_go_to_the_inputs_that_they_name(tmp_path):
    (tmp_path / "m.onnx").write_bytes(ARITHMETIC)
    for name, array in {"a": A.astype(np.float64), "b": B}.items():
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), tmp_path / f"input {name}.pb")
    inputs = ["--input", "input b.pb", "--input", "input a.pb"]
    command("run", "m.onnx", "--device", "cpu", *inputs, "--output", "out.npz", cwd=tmp_path)
    assert_array_equal(np.load(tmp_path / "out.npz")["difference"], A - B)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "not an ONNX tensor"),
        (ARITHMETIC, "not an ONNX tensor"),
        (onnx.numpy_helper.from_array(X).SerializeToString()[:-1], "not an ONNX tensor, or is damaged"),
        (onnx.TensorProto(data_type=1, dims=[3], float_data=[1]).SerializeToString(), "takes 12 bytes, but has 4"),
        (onnx.numpy_helper.from_array(np.array(["text"], object)).SerializeToString(), "STRING is not supported"),
    ],
    ids=["empty", "model", "truncated", "short", "strings"],
)
def test_a_bad_pb_file_is_named_with_its_fault(pass_through, contents, cause):
    message = pass_through(contents, "float32", status=1, name="input_0.pb")
    assert "input_0.pb" in message and cause in message
