"""The command's inputs for people without .npy files: literals, images and sounds."""

import io
import json
import re
import struct
import wave
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from small_models import ARITHMETIC, DIGITS, ROOT, SEVEN, command, identity

RANDOM = np.random.default_rng(0)
PHOTO = Image.fromarray(RANDOM.integers(0, 256, (6, 9, 3), np.uint8)).resize((45, 30), Image.Resampling.BICUBIC)
RGB = np.asarray(PHOTO)
ALPHA = RANDOM.integers(0, 256, (30, 45, 1), np.uint8)
DEEP = RANDOM.integers(0, 65536, (30, 45, 3), np.uint16)
STEREO = RANDOM.integers(-32768, 32768, (500, 2), np.int16)
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
ANY_IMAGE = ("h", "w", 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pass_through(value, shape, options="", dtype=np.float32, status=0):
    """What a model gets for a literal or for the bytes of a file, or else the command's message."""
    Path("m.onnx").write_bytes(identity(dtype, shape))
    if isinstance(value, bytes):
        Path("file").write_bytes(value)
        value = "file"
    printed = command(
        "run", "m.onnx", "--device=cpu", "--input", value, "--output=y.npy", *options.split(), status=status
    )
    return printed if status else np.load("y.npy")


@pytest.mark.parametrize(
    ("text", "shape", "dtype", "expected"),
    [
        ("[[1, 2], [3, 4]]", ("n", 2), np.int32, [[1, 2], [3, 4]]),
        ("x=[[1.  2.5]\n [-3. 4e-2]]", None, np.float64, [[1, 2.5], [-3, 0.04]]),
        ("101,2023, 102", ("batch", "length"), np.int64, [[101, 2023, 102]]),
        ("(+1, .5,)", ("n",), np.float16, [1, 0.5]),
        ("1 2 3 4 5 6", (2, 3), np.uint8, [[1, 2, 3], [4, 5, 6]]),
        ("[[11]]", None, np.int8, [[11]]),
        ("-7", (), np.int64, -7),
        ("0.25", (2, "n"), np.float32, [[0.25], [0.25]]),
        ("[true, False]", ("n",), np.bool_, [True, False]),
        ('[nan, -inf, "Infinity"]', ("n",), np.float32, [np.nan, -np.inf, np.inf]),
        ("[18446744073709551615, 9007199254740993]", ("n",), np.uint64, [2**64 - 1, 2**53 + 1]),
        ("[]", (1, "n"), np.float32, [[]]),
    ],
)
def test_a_literal_gives_its_tensor(text, shape, dtype, expected):
    assert_array_equal(pass_through(text, shape, dtype=dtype), np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[1, 2], [3]]", "items of the shapes [2] and [1]"),
        ("[1, [2]]", "items of the shapes [] and [1]"),
        ("[1, 2", "a closing bracket is missing"),
        ("[1, 2)", 'expected a number, but found ")"'),
        ("[1], [2]", "expected nothing after the last bracket"),
        ("1,,2", 'expected a number, but found ",2"'),
        ("[1, two]", 'expected a number, but found "two]"'),
        ("1,000", "a comma parts numbers"),
        ("1,2\n3,4", "several lines need brackets"),
        ("1.5", "1.5 is not an integer"),
        ("[300]", "300 is out of range for u8"),
        ("[" * 5000, "at most 16 axes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_literal_is_named_after_its_input(text, cause):
    message = pass_through(text, None, dtype=np.uint8, status=1)
    assert message.startswith('InputError: input "x": ')
    assert cause in message


def test_one_number_fills_the_shape_that_other_inputs_decide():
    Path("m.onnx").write_bytes(ARITHMETIC)
    report = json.loads(command("run", "m.onnx", "--input", "2", "--input=[[1,2,4],[8,8,8]]", "--json"))
    assert report["outputs"][0]["values"] == [[2, 1, 0.5], [0.25] * 3]
    assert report["made_up_sizes"] == []


def test_a_missing_file_is_not_taken_for_a_literal():
    assert 'cannot read "1 (copy).png": No such file' in pass_through("1 (copy).png", None, status=1)


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def png(width, height, depth, kind, rows, interlaced=0):
    """Of a kind that Pillow does not write."""

    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, interlaced))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def as_pillow_reads(contents):
    return contents, np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(contents))).convert("RGB")) / 255


def turned(form, orientation, endian=">"):
    exif = Image.Exif()
    exif.endian = endian
    exif[0x10F], exif[0x112] = "a camera", orientation
    return as_pillow_reads(saved(PHOTO, form, exif=exif.tobytes()))


def over_white(colors, alpha):
    return np.broadcast_to(1 - (1 - colors / 255) * (alpha / 255), RGB.shape)


PALETTE = PHOTO.quantize(16)
ADAM7 = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]
IMAGES = {
    "RGB": (saved(PHOTO), RGB / 255),
    "grey": as_pillow_reads(saved(PHOTO.convert("L"))),
    "one bit": as_pillow_reads(saved(PHOTO.convert("1"))),
    "palette": as_pillow_reads(saved(PALETTE)),
    "palette with a transparent colour": (
        saved(PALETTE, transparency=3),
        over_white(np.asarray(PALETTE.convert("RGB")), 255 * (np.asarray(PALETTE)[..., None] != 3)),
    ),
    "alpha": (saved(Image.fromarray(np.dstack([RGB, ALPHA]))), over_white(RGB, ALPHA)),
    "grey with alpha": (saved(Image.fromarray(np.dstack([RGB[..., 0], ALPHA]))), over_white(RGB[..., :1], ALPHA)),
    "16-bit grey": (saved(Image.fromarray(DEEP[..., 0])), DEEP[..., [0, 0, 0]] / 65535),
    "16-bit RGB": (png(45, 30, 16, 2, DEEP.astype(">u2")), DEEP / 65535),
    "interlaced": (png(45, 30, 8, 2, [row for y, dy, x, dx in ADAM7 for row in RGB[y::dy, x::dx]], 1), RGB / 255),
    "JPEG": as_pillow_reads(saved(PHOTO, "JPEG")),
    "progressive JPEG": as_pillow_reads(saved(PHOTO, "JPEG", progressive=True)),
    "grey JPEG": as_pillow_reads(saved(PHOTO.convert("L"), "JPEG")),
    "CMYK JPEG": as_pillow_reads(saved(Image.fromarray(np.dstack([RGB, ALPHA]), "CMYK"), "JPEG")),
    "JPEG with a film after it": as_pillow_reads(saved(PHOTO, "JPEG") + b"\0\0\0\x18ftypmp42"),
    **{f"JPEG of orientation {number}": turned("JPEG", number) for number in range(9)},
    "JPEG with little-endian EXIF": turned("JPEG", 6, "<"),
    "turned PNG": turned("PNG", 8),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_gives_what_a_viewer_shows(name):
    contents, expected = IMAGES[name]
    assert_allclose(pass_through(contents, ANY_IMAGE, "--scale 0..1"), expected, atol=1e-6)


def resized(width, height, box=None):
    planes = [Image.fromarray(RGB[..., channel].astype(np.float32)) for channel in range(3)]
    return np.dstack([plane.resize((width, height), Image.Resampling.BILINEAR, box) for plane in planes])


def planar(pixels):
    return pixels.transpose(2, 0, 1)[None]


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "expected"),
    [
        (("n", 3, 8, 8), np.float32, "", planar((resized(8, 8, (7, 0, 37, 30)) / 255 - MEAN) / DEVIATION)),
        (ANY_IMAGE, np.float32, "--channels BGR", ((RGB / 255 - MEAN) / DEVIATION)[..., ::-1]),
        ((1, 64, 50, 3), np.float32, "--fit stretch --scale -1..1", resized(50, 64)[None] / 127.5 - 1),
        ((12, 12, 3), np.float32, "--fit pad --scale 0..255", np.pad(resized(12, 8), [(2, 2), (0, 0), (0, 0)])),
        (("n", 3, 10, "w"), np.float32, "--mean 0.5 --std [1,2,4]", planar((resized(15, 10) / 255 - 0.5) / [1, 2, 4])),
        (("n", "num_channels", "h", "w"), np.float32, "--dim w=9 --scale 0..255", planar(resized(9, 6))),
        ((None,) * 4, np.float32, "--shape x=1,3,6,9 --scale 0..255", planar(resized(9, 6))),
        (None, np.uint8, "--layout wnch", RGB.transpose(1, 2, 0)[:, None]),
        (ANY_IMAGE, np.int8, "", RGB.astype(int) - 128),
        ((1, 1, 30, 45), np.float32, "", (RGB @ [0.299, 0.587, 0.114])[None, None] / 255),
        (("h", "w", 4), np.uint8, "", np.asarray(PHOTO.convert("RGBA"))),
    ],
)
def test_an_image_is_made_to_fit_its_input(shape, dtype, options, expected):
    result = pass_through(saved(PHOTO), shape, options, dtype)
    assert result.shape == expected.shape
    assert_allclose(result, expected, atol=1e-4)


def test_alpha_stays_for_a_model_that_takes_it():
    pixels = np.dstack([RGB, ALPHA])
    assert_array_equal(pass_through(saved(Image.fromarray(pixels)), ("h", "w", 4), dtype=np.uint8), pixels)


def test_a_drawing_is_recognised():
    seven = np.load(SEVEN)[0]
    Image.fromarray((seven * 255 / seven.max()).astype(np.uint8)).resize((64, 64), Image.Resampling.NEAREST).save(
        "7.png"
    )
    assert "  [7]" in command("run", DIGITS, "--input", "7.png", "--scale", f"0..{seven.max()}").splitlines()


def test_the_manuals_photo_is_described_as_it_shows_and_its_options_change_nothing():
    line, shown = re.search(
        r"```sh\npumice (run resnet.onnx .*)\n```\s+```\n.*\n((?:.*\n){3})", (ROOT / "docs/command.md").read_text()
    ).groups()
    Path("resnet.onnx").write_bytes(identity(np.float32, ("batch", 3, 224, 224), "pixel_values"))
    PHOTO.resize((640, 427)).save("photo.jpg")
    assert command(*line.split()).splitlines()[1:4] == shown.splitlines()
    report = json.loads(command(*line.split(), "--json"))
    assert json.loads(command(*line.split(), "--json", *report["inputs"][0]["options"].split())) == report


def pcm(samples, width=2, rate=16000):
    """Python's own WAV file, with `samples` in the high bytes of each number."""
    wide = samples.astype("<i4") << 16 ^ (-(2**31) if width == 1 else 0)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples.shape[1], width, rate, 0, "NONE", ""))
        writer.writeframes(wide[..., None].view(np.uint8)[..., 4 - width :].tobytes())
    return file.getvalue()


def floats(samples, rate=16000, extensible=False, before_data=b"", length=None):
    frame = samples.shape[1] * samples.itemsize
    form = struct.pack("<HIIHH", samples.shape[1], rate, rate * frame, frame, 8 * samples.itemsize)
    tail = struct.pack("<HHI", 22, 8 * samples.itemsize, 0) + bytes.fromhex("0300000000001000800000aa00389b71")
    form = b"\xfe\xff" + form + tail if extensible else b"\3\0" + form
    body = b"WAVEfmt " + struct.pack("<I", len(form)) + form + before_data
    body += b"data" + struct.pack("<I", length or samples.nbytes) + samples.tobytes()
    return b"RIFF" + struct.pack("<I", length or len(body)) + body


UNIT = STEREO / 32768
SOUNDS = {
    "8 bits": (pcm(STEREO, 1), (STEREO >> 8) / 128),
    **{f"{8 * width} bits": (pcm(STEREO, width), UNIT) for width in (2, 3, 4)},
    "floats beyond full scale": (floats(3 * UNIT.astype("<f4")), 3 * UNIT),
    "doubles": (floats(UNIT), UNIT),
    "extensible": (floats(UNIT.astype("<f4"), extensible=True), UNIT),
    "with a chunk of odd length": (floats(UNIT, before_data=b"JUNK\3\0\0\0abc\0"), UNIT),
    "written to a pipe": (floats(UNIT, length=0xFFFFFFFF), UNIT),
}


@pytest.mark.parametrize("name", SOUNDS)
def test_a_sound_gives_its_samples(name):
    contents, expected = SOUNDS[name]
    assert_array_equal(pass_through(contents, ("n", 2, "time")), expected.T[None])


@pytest.mark.parametrize(
    ("samples", "shape", "dtype", "options", "expected"),
    [
        (STEREO, ("batch", "time"), np.float32, "", UNIT.mean(1)[None]),
        (STEREO, ("time", 2), np.int16, "", STEREO),
        (STEREO, None, np.float32, "--layout CT --scale -32768..32768", STEREO.T),
        (STEREO[:, :1], (2, "time"), np.float32, "", UNIT.T[[0, 0]]),
        (STEREO[:, :1], (1, 512, 1), np.float32, "", np.pad(UNIT[None, :, :1], [(0, 0), (0, 12), (0, 0)])),
        (STEREO[:, :1], (100,), np.float32, "--fit crop", UNIT[:100, 0]),
    ],
)
def test_a_sound_is_made_to_fit_its_input(samples, shape, dtype, options, expected):
    assert_array_equal(pass_through(pcm(samples), shape, options, dtype), expected.astype(dtype), strict=True)


@pytest.mark.parametrize(("old", "new"), [(44100, 16000), (48000, 16000), (8000, 22050)])
def test_resampling_keeps_a_tone_and_drops_one_that_the_new_rate_cannot_hold(old, new):
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate // 10) / rate)

    too_high = tone(0.52 * new, old) if new < old else 0
    result = pass_through(floats((tone(3000, old) + too_high)[:, None], old), ("time",), f"--rate {new}")
    assert_allclose(result[100:-100], tone(3000, new)[100:-100], atol=1e-3)


@pytest.mark.parametrize(
    ("contents", "shape", "options", "cause"),
    [
        (saved(PHOTO, "JPEG")[:-100], ANY_IMAGE, "", "the JPEG image cannot be decoded: the file is cut short"),
        (saved(PHOTO, "JPEG", progressive=True)[:-100], ANY_IMAGE, "", "cut short"),
        (saved(PHOTO)[:-100], ANY_IMAGE, "", "the PNG image cannot be decoded: the file is cut short"),
        (saved(PHOTO)[:100] + b"oops" + saved(PHOTO)[104:], ANY_IMAGE, "", "IDAT"),
        (png(100_000, 100_000, 8, 2, []), ANY_IMAGE, "", "100000 x 100000 pixels"),
        (saved(PHOTO, "WEBP"), ANY_IMAGE, "", "WebP format; save it as PNG or JPEG"),
        (saved(PHOTO, "TIFF"), ANY_IMAGE, "", "TIFF"),
        (saved(PHOTO), ("n", 784), "", "--layout"),
        (saved(PHOTO), (1, 3, "h", 3), "", "--layout"),
        (saved(PHOTO), (8, 3, 4, 5), "", "not the shape of one file"),
        (saved(PHOTO), ANY_IMAGE, "--layout NCHW", "has 4 axes"),
        (saved(PHOTO), ANY_IMAGE, "--layout NCT", "needs the letters HW"),
        (saved(PHOTO), ANY_IMAGE, "--channels grey", "gives 1, but the model takes 3"),
        (saved(PHOTO), ANY_IMAGE, "--mean 1,2", "one for each of 3 channels"),
        (saved(PHOTO), ANY_IMAGE, "--shape x=4,4,1", "--shape gives [4,4,1]"),
        (saved(PHOTO), ANY_IMAGE, "--rate 8000", "--rate is for sounds"),
        (pcm(STEREO)[:-100], ("time",), "", "the WAV file cannot be decoded: it is cut short"),
        (pcm(STEREO[:0]), ("time",), "", "has no samples"),
        (pcm(STEREO).replace(b"fmt ", b"oops"), ("time",), "", "cannot be decoded"),
        (pcm(STEREO), ("n", 80, 3000), "", "no spectrogram"),
        (pcm(STEREO), (1, 100), "", "500 samples at 16000 Hz"),
        (pcm(STEREO[:, [0, 1, 0]]), (2, "time"), "", "has 3 channels"),
        (b"\0\0\0\x1cftypM4A ", ("time",), "", "MP4 format; save its sound as WAV"),
        ("[1,2]", None, "--scale 0..1", "are for images and sounds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_does_not_fit_names_the_cause(contents, shape, options, cause):
    assert cause in pass_through(contents, shape, options, status=1)
