"""Loading GGUF files and folders of safetensors: their forms, their state, quantising, saving, and damaged ones."""

import json
import pickle
import re
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest

import pumice
from checkpoints import gguf_contents, random_tensors, tiny_config, write_folder, write_gguf
from small_models import command

CONFIG = tiny_config()
PROMPT, STEP = np.array([[3, 1, 4, 1, 5, 9, 2]]), np.array([[6]])


def logits_of(model):
    return np.stack([model.run({"input_ids": ids})["logits"] for ids in (PROMPT, STEP)])


def error_of(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model-1.5", CONFIG)


@pytest.fixture
def file(tmp_path):
    return write_gguf(tmp_path / "model.gguf", *gguf_contents(CONFIG))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return logits_of(pumice.load(write_folder(tmp_path_factory.mktemp("model"), CONFIG), "cpu"))


def as_in_the_hubs_cache(place):
    folder, blobs = write_folder(place / "snapshots/main", CONFIG, shards=2), place / "blobs"
    blobs.mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../../blobs/{number}")
    return folder


def as_version_2(place):
    path = write_gguf(place / "no-extension", *gguf_contents(CONFIG))
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    return path


def in_splits(place, **options):
    return write_gguf(place / "m.gguf", *gguf_contents(CONFIG), split_max_tensors=8, **options)


FORMS = {
    "shards": lambda place: write_folder(place, CONFIG, shards=3),
    "the hub's cache": as_in_the_hubs_cache,
    "config.json": lambda place: write_folder(place, CONFIG) / "config.json",
    "version 2": as_version_2,
    "bytes": lambda place: write_gguf(place / "m.gguf", *gguf_contents(CONFIG)).read_bytes(),
    "aligned": lambda place: write_gguf(place / "m.gguf", *gguf_contents(CONFIG), alignment=4096),
    "splits": in_splits,
    "a first split with no tensors": lambda place: in_splits(place, small_first_shard=True),
    "a later split": lambda place: in_splits(place).with_name("m-00002-of-00003.gguf"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_model_gives_its_logits(form, expected, tmp_path):
    assert error_of(logits_of(pumice.load(FORMS[form](tmp_path), "cpu")), expected) < 1e-5


def test_the_cache_is_state(folder, expected):
    model = pumice.load(folder, "cpu")
    assert [tensor.name for tensor in (*model.inputs, *model.outputs)] == ["input_ids", "logits"]
    model.run({"input_ids": PROMPT})
    clone = model.clone()
    for each in (model, clone):
        np.testing.assert_array_equal(each.run({"input_ids": STEP})["logits"], expected[1])
    recordings = model.stats()["recordings"]
    model.run({"input_ids": STEP})
    assert model.stats()["recordings"] <= recordings + 1
    assert model.state["past.1.value"].shape == (1, 2, 9, 16)
    with pytest.raises(pumice.InputError, match="Reset the state"):
        model.run({"input_ids": [[1], [2]]})
    model.reset_state()
    np.testing.assert_array_equal(logits_of(model), expected)


@pytest.mark.parametrize("ids", [[[96]], [[-1]], [[2**32]], np.zeros((1, 0), np.int64)])
def test_ids_that_are_no_tokens_are_refused(ids, folder):
    with pytest.raises(pumice.InputError, match=r"out of range|no tokens"):
        pumice.load(folder, "cpu").run({"input_ids": ids})


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe", "phi3"])
@pytest.mark.parametrize("quantize", ["q8", "q4"])
def test_quantising_keeps_weights_that_its_blocks_can_hold(kind, quantize, tmp_path):
    config, blocks = tiny_config(kind), gguf.GGMLQuantizationType.Q4_0
    tensors = random_tensors(config)
    tensors |= {name: gguf.dequantize(gguf.quantize(x, blocks), blocks) for name, x in tensors.items() if x.ndim == 2}
    folder = write_folder(tmp_path, config, tensors)
    whole, packed = pumice.load(folder, "cpu"), pumice.load(folder, "cpu", quantize=quantize, precision="f32")
    assert error_of(logits_of(packed), logits_of(whole)) < 1e-5
    assert packed.stats()["weight_bytes"] < whole.stats()["weight_bytes"] / 2


@pytest.mark.devices("cpu", "vulkan")
def test_weights_are_not_widened(device, tmp_path):
    config = tiny_config(hidden_size=256, intermediate_size=512, head_dim=64, vocab_size=512)
    tensors = random_tensors(config, np.float16)
    folder, elements = write_folder(tmp_path, config, tensors), sum(tensor.size for tensor in tensors.values())
    for quantize, bytes_each in [(None, 2.05), ("q8", 1.2), ("q4", 0.8)]:
        assert pumice.load(folder, device, quantize=quantize).stats()["weight_bytes"] < bytes_each * elements


@pytest.mark.devices("vulkan")
def test_a_decoding_layer_is_five_kernels_deep_and_adds_none_to_compile(device, tmp_path):
    def stats_with(layers):
        config = tiny_config(num_hidden_layers=layers)
        model = pumice.load(write_gguf(tmp_path / f"{layers}.gguf", *gguf_contents(config), "Q4_0"), device)
        for index in range(layers):
            for part in ("key", "value"):
                model.state[f"past.{index}.{part}"] = np.zeros((1, 2, 3, 16), np.float16)
        model.run({"input_ids": STEP})
        return model.stats()

    few, more = stats_with(3), stats_with(4)
    assert more["barriers"] - few["barriers"] <= 5
    assert more["kernels_compiled"] == few["kernels_compiled"]


def test_quantize_is_refused_where_it_would_do_nothing(folder, tmp_path):
    quantised = write_gguf(tmp_path / "q.gguf", *gguf_contents(CONFIG), "Q8_0")
    pumice.load(folder, "cpu").save(tmp_path / "m.pumice")
    for path, message in [(quantised, "is quantised already"), (tmp_path / "m.pumice", "is for a language model")]:
        with pytest.raises(pumice.InputError, match=message):
            pumice.load(path, "cpu", quantize="q4")
    with pytest.raises(pumice.InputError, match='quantize is "q4", "q8" or None'):
        pumice.load(folder, "cpu", quantize="q5")


@pytest.mark.parametrize(("kind", "matrices"), [("llama", "F32"), ("gemma3_text", "BF16"), ("qwen3_moe", "Q4_1")])
def test_a_model_saves_as_a_module(kind, matrices, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *gguf_contents(tiny_config(kind)), matrices)
    model = pumice.load(path, "cpu")
    model.save(tmp_path / "model.pumice")
    copies = [pumice.load(tmp_path / "model.pumice", "cpu"), pickle.loads(pickle.dumps(model))]
    expected = logits_of(model)
    for copy in copies:
        assert error_of(logits_of(copy), expected) < 1e-6
        assert copy.stats()["weight_bytes"] == model.stats()["weight_bytes"]


def test_the_command_quantises_compiles_and_runs_a_folder(folder, tmp_path):
    command("compile", f"{folder}/", "--quantize", "q8", "--device", "cpu", cwd=tmp_path)
    np.save(tmp_path / "ids.npy", PROMPT)
    command("run", "model-1.5.pumice", "--input", "ids.npy", "--output", "out.npy", "--device", "cpu", cwd=tmp_path)
    expected = logits_of(pumice.load(folder, "cpu", quantize="q8"))[0]
    assert error_of(np.load(tmp_path / "out.npy"), expected) < 1e-6


def test_check_allows_for_rounded_activations(folder, tmp_path):
    np.save(tmp_path / "ids.npy", PROMPT)
    options = ["--quantize", "q8", "--input", tmp_path / "ids.npy", "--device", "cpu", "--json"]
    assert json.loads(command("check", folder, *options))["agrees"]


def test_metadata_reaches_python(tmp_path):
    name, keys, tensors = gguf_contents(CONFIG)
    words = {"tokenizer.tokens": [b"a", "é".encode(), b"\xff"], "tokenizer.scores": [0.5, -1.0], "tokenizer.bos": True}
    first = write_gguf(tmp_path / "m.gguf", name, keys | words, tensors, split_max_tensors=16)
    metadata = pumice._native.read_gguf_metadata(first.with_name("m-00002-of-00002.gguf"))
    assert metadata["tokenizer.tokens"] == ["a", "é", "\udcff"]
    assert (metadata["tokenizer.scores"], metadata["llama.block_count"]) == ([0.5, -1.0], 2)
    assert metadata["tokenizer.bos"] is True


UNSUPPORTED_SETTINGS = [
    ({"model_type": "mamba"}, r'"mamba".*pumice\.torch\.export'),
    ({"hidden_act": "relu2"}, '"hidden_act" is "relu2"'),
    ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, '"dynamic"'),
    ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, '"mrope_section"'),
    ({"partial_rotary_factor": 0.5}, '"partial_rotary_factor"'),
    ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ({"model_type": "qwen2", "layer_types": ["full_attention", "linear_attention"]}, '"linear_attention"'),
    ({"is_causal": False}, '"is_causal"'),
]


@pytest.mark.parametrize(("changes", "message"), UNSUPPORTED_SETTINGS)
def test_a_folders_setting_that_is_not_understood_is_refused(changes, message, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    with pytest.raises(pumice.UnsupportedError, match=message):
        pumice.load(folder, "cpu")


def test_what_a_gguf_file_holds_and_is_not_understood_is_refused(tmp_path):
    name, keys, tensors = gguf_contents(CONFIG)
    cases = {
        r'"mamba".*pumice\.torch\.export': {"name": "mamba"},
        '"llama.attention.clamp_kqv"': {"keys": keys | {"attention.clamp_kqv": 8.0}},
        '"llama.expert_count" is 8': {"keys": keys | {"expert_count": 8}},
        '"blk.0.attn_sinks.weight"': {"tensors": tensors | {"blk.0.attn_sinks.weight": np.ones(4)}},
        "big-endian": {"endianess": gguf.GGUFEndian.BIG},
        "TQ1_0": {"tensors": {"token_embd.weight": np.ones((96, 256))}, "matrices": "TQ1_0"},
    }
    for message, changes in cases.items():
        path = write_gguf(tmp_path / "m.gguf", **{"name": name, "keys": keys, "tensors": tensors} | changes)
        with pytest.raises(pumice.UnsupportedError, match=message):
            pumice.load(path, "cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, "has the tensors of more"),
        ({"num_hidden_layers": 3}, r'"model\.layers\.2\..*" is missing'),
        ({"num_hidden_layers": 2**31 - 1}, "the most is"),
        ({"hidden_size": 32}, r"is \[96,64\], but the model's settings make it \[96,32\]"),
        ({"num_attention_heads": 0}, '"num_attention_heads" is 0'),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"rope_theta": "big"}, '"rope_theta" is "big"'),
    ],
)
def test_settings_that_do_not_fit_the_tensors_are_a_model_error(changes, message, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    with pytest.raises(pumice.ModelError, match=message):
        pumice.load(folder, "cpu")


def test_a_path_that_is_only_part_of_a_model_says_what_is_missing(folder, tmp_path):
    def refusal(path):
        with pytest.raises(pumice.ModelError) as error:
            pumice.load(path, "cpu")
        return str(error.value)

    assert "path of the folder" in refusal(folder / "model.safetensors")
    assert "no config.json" in refusal(tmp_path)
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(folder)
    (folder / "model.safetensors").unlink()
    assert "neither model.safetensors nor" in refusal(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../a.safetensors"}}))
    assert "not in its folder" in refusal(folder)
    first = in_splits(tmp_path)
    assert "one of 3 splits" in refusal(first.read_bytes())
    first.with_name("m-00003-of-00003.gguf").unlink()
    assert "m-00003-of-00003.gguf" in refusal(first)


def damaged_gguf_files(data):
    def with_word(offset, value, form="<Q"):
        return data[:offset] + struct.pack(form, value) + data[offset + struct.calcsize(form) :]

    tensors, keys = struct.unpack_from("<QQ", data, 8)
    entry = data.index(b"blk.0.attn_q.weight") + len("blk.0.attn_q.weight")  # its rank, two sizes, type and offset
    (offset,) = struct.unpack_from("<Q", data, entry + 24)
    yield from (data[:end] for end in (0, 3, 8, 23, 100, entry, entry + 30, len(data) // 2, len(data) - 40))
    for huge in (2**20, 2**32, 2**40, 2**63, 2**64 - 1):
        yield from (with_word(place, huge) for place in (8, 16, 24, entry + 4, entry + 12, entry + 24))
    for step in (-1, 1):
        yield from (with_word(8, tensors + step), with_word(16, keys + step), with_word(entry + 24, offset + 32 * step))
    yield from (with_word(entry, 2**32 - 1, "<I"), with_word(entry + 20, 1, "<I"), with_word(entry + 20, 2**31, "<I"))
    yield data[:8] + struct.pack("<QQQsI", 0, 1, 1, b"a", 9) + struct.pack("<IQ", 9, 1) * 100_000


def damaged_safetensors_files(data):
    (length,) = struct.unpack_from("<Q", data)
    header, rest = json.loads(data[8 : 8 + length]), data[8 + length :]
    name = "model.layers.0.self_attn.q_proj.weight"
    start, end = header[name]["data_offsets"]
    yield from (data[:end] for end in (0, 7, 8, 100, 8 + length, len(data) - 1))
    yield from (struct.pack("<Q", lie) + data[8:] for lie in (0, length - 9, length + 8, 2**40, 2**64 - 1))
    lies = [{"data_offsets": ends} for ends in ([start + 4, end + 4], [end, start], [0, 2**62], [-4, 4], [1], "a")]
    lies += [{"shape": shape} for shape in ([64, 63], [2**32, 2**32], [-64, -64], [4096], None)] + [{"dtype": "F16"}]
    texts = [json.dumps(header | {name: header[name] | lie}).encode() for lie in lies]
    for text in (*texts, b"[" * 10**7, b'{"a":' + b"[" * 10**6 + b"]" * 10**6 + b"}"):
        yield struct.pack("<Q", len(text)) + text + rest


LOAD_EACH = """
import re, resource, sys, pumice
device = pumice.get_device("cpu")
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (256 << 20),) * 2)
for path in sys.argv[1:]:
    try:
        pumice.load(path, device)
    except pumice.ModelError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_files_that_are_cut_short_or_lie_are_model_errors_under_a_memory_cap(file, folder, tmp_path):
    paths = []
    for data in damaged_gguf_files(file.read_bytes()):
        paths.append(tmp_path / f"{len(paths)}.gguf")
        paths[-1].write_bytes(data)
    for data in damaged_safetensors_files((folder / "model.safetensors").read_bytes()):
        paths.append(write_folder(tmp_path / str(len(paths)), CONFIG, {}))
        (paths[-1] / "model.safetensors").write_bytes(data)
    lines = subprocess.check_output([sys.executable, "-c", LOAD_EACH, *paths], text=True, timeout=60).splitlines()
    assert [re.match(r'cannot load "(.*?)(/config.json)?"', line)[1] for line in lines] == [str(path) for path in paths]
