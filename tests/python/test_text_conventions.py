"""Tokenizers, chat templates, stop tokens and sampling defaults, from GGUF metadata and from folders."""

import itertools
import random
from datetime import datetime

import pytest
import tokenizers

import pumice
from bench.llama_agreement import TEXTS
from pumice.text import _folder, _gguf, _template
from pumice.text._stream import StopFilter
from pumice.text._tokenizer import PromptTooLongError
from text_models import (
    CONTROL,
    MERGES,
    byte_level_tokenizer,
    sentence_piece_keys,
    spelled,
    write_json,
    write_tokenizer,
)


def byte_level_keys(pre="smollm", more_tokens=(), merges=MERGES, **keys):
    tokens = [*CONTROL, *spelled(range(256)), *dict.fromkeys([*map("".join, merges), *more_tokens])]
    types = [3] * len(CONTROL) + [1] * (len(tokens) - len(CONTROL))
    keys |= {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": types, "merges": [*map(" ".join, merges)]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def spellings(metadata, text):
    return [metadata["tokenizer.ggml.tokens"][token] for token in _gguf.from_metadata(metadata).tokenizer.encode(text)]


def text_of(tokenizer, ids):
    return b"".join(map(tokenizer.bytes_of, ids)).decode()


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| getURL|'s| 12345| (|x|)|\n|\n|/| | y"),
        ("smollm", "I|'|M| getURL|'s| |1|2|3|4|5| (|x|)|\n|\n|/| | y"),
        ("llama-bpe", "I|'M| getURL|'s| |123|45| (|x|)\n\n|/| | y"),
        ("qwen2", "I|'M| getURL|'s| |1|2|3|4|5| (|x|)\n\n|/| | y"),
        ("tekken", "I|'M| get|URL|'s| |1|2|3|4|5| (|x|)\n\n/| | y"),
        ("gpt-4o", "I'M| get|URL's| |123|45| (|x|)\n\n/| | y"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(pre, words):
    text = spelled(words.replace("|", "").encode())
    # Any two neighbours merge, so that each word becomes one token.
    cuts = itertools.combinations(range(len(text) + 1), 3)
    merges = [*dict.fromkeys((text[start:middle], text[middle:end]) for start, middle, end in cuts)]
    expected = [spelled(word.encode()) for word in words.split("|")]
    assert spellings(byte_level_keys(pre, merges=merges), words.replace("|", "")) == expected


def test_only_some_tokenizers_take_a_word_that_no_merge_makes():
    assert spellings(byte_level_keys("llama-bpe", ["xyz"]), "xyz") == ["xyz"]
    assert spellings(byte_level_keys("qwen2", ["xyz"]), "xyz") == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({}, "abc", "<s> ▁abc"),
        ({}, "ab", "<s> ▁ ab"),  # which scores above ▁a
        ({}, "<s>cé", "<s> ▁ c <0xC3> <0xA9>"),
        ({}, "c     c", "<s> ▁ c ▁▁▁ ▁▁ c"),
        ({}, "c</s>c<b>a", "<s> ▁ c </s> ▁ c <b> ▁a"),
        ({"add_space_prefix": False, "add_bos_token": False}, "abc a", "a bc ▁a"),
    ],
)
def test_sentence_piece_merges_by_score(keys, text, expected):
    assert spellings(sentence_piece_keys(**keys), text) == expected.split()


def test_the_tokens_of_phi_3_swallow_the_blanks_after_them():
    assert spellings(sentence_piece_keys() | {"general.architecture": "phi3"}, "</s>\n a") == ["<s>", "</s>", "▁a"]


@pytest.fixture(params=["folder", "gguf", "sentence-piece"])
def tokenizer(request, tmp_path):
    if request.param == "folder":
        return _folder.read(write_tokenizer(tmp_path)).tokenizer
    keys = byte_level_keys() if request.param == "gguf" else sentence_piece_keys(add_space_prefix=False)
    return _gguf.from_metadata(keys).tokenizer


def test_escaped_text_has_no_control_token_and_comes_back_whole(tokenizer):
    control = [*tokenizer.control_tokens]
    parts = [*control, "<", "|", "s>", "a", " ", "\ufdd0", "\ufdd1", "\ufdd2"]
    choose = random.Random(0).choices
    for text in (*TEXTS, *control, *("".join(choose(parts, k=8)) for _ in range(200))):
        ids = tokenizer.encode_escaped(tokenizer.escape(text))
        assert not {*ids} & {*tokenizer.control_tokens.values()}
        assert text_of(tokenizer, ids) == text
    assert text_of(tokenizer, tokenizer.encode("a\ufdd0\ufdd1b" + control[1])) == "a\ufdd0\ufdd1b"


def test_a_gguf_file_and_a_folder_give_the_ids_of_the_original(tmp_path):
    original = byte_level_tokenizer()
    for conventions in (_folder.read(write_tokenizer(tmp_path)), _gguf.from_metadata(byte_level_keys())):
        assert [conventions.tokenizer.encode(text) for text in TEXTS] == [original.encode(text).ids for text in TEXTS]


def test_turn_markers_are_control_tokens_however_they_are_declared(tmp_path):
    original = byte_level_tokenizer()
    original.add_tokens([tokenizers.AddedToken(name, normalized=True) for name in ("<|user|>", "<think>")])
    original.enable_truncation(2)
    late = {"content": "[INST]", "special": True, "normalized": False}
    size = original.get_vocab_size()
    tokenizer = _folder.read(write_tokenizer(tmp_path, original, added_tokens_decoder={size: late})).tokenizer
    text = "<|user|><think>[INST]"
    assert tokenizer.encode(text) == [size - 2, size - 1, size]
    assert text_of(tokenizer, tokenizer.encode(text)) == "<think>"
    assert text_of(tokenizer, tokenizer.encode_escaped(tokenizer.escape(text))) == text


@pytest.mark.parametrize("decoder", [None, tokenizers.decoders.Metaspace(), tokenizers.decoders.WordPiece()])
def test_other_decoders_give_their_own_text(decoder, tmp_path):
    original = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "##b": 1, "c": 2}, unk_token="c"))
    original.decoder = decoder
    tokenizer = _folder.read(write_tokenizer(tmp_path, original)).tokenizer
    for first, *rest in itertools.product(range(3), repeat=3):
        text = tokenizer.bytes_of(first, is_first=True).decode() + text_of(tokenizer, rest)
        assert text == original.decode([first, *rest])


def test_a_prompt_opens_with_one_bos(tmp_path):
    original = byte_level_tokenizer()
    special = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    original.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A <|im_end|>", None, special)
    a = original.token_to_id("a")
    for conventions in (
        _folder.read(write_tokenizer(tmp_path / "processor", original)),
        _folder.read(write_tokenizer(tmp_path / "setting", add_bos_token=True, bos_token={"content": "<|im_start|>"})),
        _gguf.from_metadata(byte_level_keys("llama-bpe", bos_token_id=1)),
    ):
        assert conventions.tokenizer.encode("a") == conventions.tokenizer.encode("<|im_start|>a") == [1, a]


def test_a_huge_prompt_is_refused_by_its_start(tokenizer, monkeypatch):
    lengths, encode = [], tokenizer._ids_of
    monkeypatch.setattr(tokenizer, "_ids_of", lambda text: lengths.append(len(text)) or encode(text))
    with pytest.raises(PromptTooLongError, match="context of 100"):
        tokenizer.encode("abc " * 1_000_000, 100)
    assert sum(lengths) < 10_000


def test_every_way_to_end_a_turn_stops(tmp_path):
    assert _gguf.from_metadata(sentence_piece_keys(eot_token_id=9, eom_token_id=10)).stop_tokens == [2, 9, 10, 270]
    write_json(write_tokenizer(tmp_path) / "generation_config.json", {"eos_token_id": [7, 8]})
    assert _folder.read(tmp_path).stop_tokens == [0, 2, 7, 8]


@pytest.mark.parametrize(
    ("generation", "sampling"),
    [
        ({}, {"temperature": 0}),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {"temperature": 0, "repetition_penalty": 1.1}),
        ({"do_sample": True, "top_p": 0.9, "max_new_tokens": 7}, {"top_p": 0.9, "top_k": 50, "max_tokens": 7}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
    ],
)
def test_a_folder_has_the_sampling_defaults_of_transformers(generation, sampling, tmp_path):
    write_json(write_tokenizer(tmp_path) / "generation_config.json", generation)
    assert _folder.read(tmp_path).sampling == sampling


def test_a_gguf_file_has_its_own_sampling_defaults(caplog):
    own = {"general.sampling.temp": 0.5, "general.sampling.top_k": 7, "general.sampling.mirostat": 2}
    sampling = _gguf.from_metadata(byte_level_keys() | own).sampling
    assert sampling == {"temperature": 0.5, "top_k": 7, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1}
    assert "mirostat" in caplog.text


def test_a_template_is_found_wherever_transformers_keeps_one(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    assert _folder.read(write_tokenizer(tmp_path, chat_template=named)).chat_template == "listed"
    write_json(write_tokenizer(tmp_path, chat_template=None) / "chat_template.json", {"chat_template": "json"})
    assert _folder.read(tmp_path).chat_template == "json"
    (write_tokenizer(tmp_path) / "chat_template.jinja").write_bytes("\ufeffé\r\nfile".encode())
    assert _folder.read(tmp_path).chat_template == "é\nfile"


@pytest.mark.parametrize(
    ("metadata", "message"),
    [(byte_level_keys("novel"), "'novel'"), (sentence_piece_keys(model="rwkv"), "'rwkv'")],
)
def test_an_unknown_tokenizer_is_named(metadata, message):
    with pytest.raises(pumice.UnsupportedError, match=message):
        _gguf.from_metadata(metadata)


@pytest.mark.parametrize(
    ("name", "content"),
    [("tokenizer.json", "{}"), ("tokenizer.json", None), ("tokenizer_config.json", "[1]"), ("config.json", "{")],
)
def test_a_damaged_file_is_named(name, content, tmp_path):
    path = write_tokenizer(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(pumice.ModelError, match=name):
        _folder.read(tmp_path)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (
            "{% for x in [1, 2, 3] %}\n  {% if x == 3 %}{% break %}{% endif %}\n{{ x }}/{{ loop.length }} {% endfor %}",
            "1/3 2/3 ",
        ),
        ("{{ {'b': 'é<', 'a': 1} | tojson }}", '{"b": "é<", "a": 1}'),
        ("{% generation %}{{ '-' * 3 }}{% endgeneration %}", "---"),
        ("{{ strftime_now('%Y')[:2] }}", datetime.now().strftime("%Y")[:2]),
    ],
)
def test_a_template_has_what_transformers_gives_it(source, text):
    assert _template.ChatTemplate(source).render({}) == text


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", pumice.InputError, "roles must alternate"),
        ("{% if %}", pumice.ModelError, "not valid"),
        ("{{ ''.__class__.__mro__ }}", pumice.ModelError, "no template may"),
        ("{{ 'a' * 10000000 }}", pumice.ModelError, "huge"),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            pumice.ModelError,
            "run",
        ),
    ],
)
def test_a_faulty_template_is_an_error(source, error, message, monkeypatch):
    monkeypatch.setattr(_template, "_MOST_SECONDS", 0.1)
    with pytest.raises(error, match=message):
        _template.ChatTemplate(source).render({})


def test_text_ends_at_the_first_stop_however_it_is_cut():
    choose = random.Random(0)
    for _ in range(2000):
        stops = ["".join(choose.choices("ab", k=choose.randint(2, 5))) for _ in range(2)]
        parts = ["".join(choose.choices("abc", k=choose.randint(0, 3))) for _ in range(6)]
        text = expected = "".join(parts)
        for end in range(len(text), 0, -1):
            if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end - max(lengths)]
        stopper, shown = StopFilter(stops), ""
        for index, part in enumerate(parts):
            if not stopper.has_stopped:
                shown += stopper.feed(part, is_last=index == len(parts) - 1)
        assert (shown, stopper.has_stopped) == (expected, expected != text)
