"""Streams of tokens, compared with a loop over `pumice.load` and with NumPy's arithmetic for sampling."""

import itertools
import logging
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pumice
from checkpoints import MODEL_TYPES, random_tensors, tiny_config, write_fixed_logits, write_folder
from test_interrupts import signal_after

VOCABULARY, PAGE = 300, 64
on_cpu = pytest.mark.devices("cpu")


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def write_model(folder, model_type="mistral", **changes):
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 4096}
    return write_folder(folder, tiny_config(model_type, **sizes | changes))


class Reference:
    """Checks tokens with the plain model, on the CPU."""

    def __init__(self, path):
        self.path = path
        self.model = pumice.load(path, "cpu")

    def check(self, prompt, tokens, count, penalty=1.0):
        """There are `count` tokens, and each is the likeliest after those before it, or as good as tied with that."""
        assert len(tokens) == count
        self.model.reset_state()
        seen, ids = set(prompt), list(prompt)
        for index, token in enumerate(tokens):
            logits = penalized(self.model.run({"input_ids": np.array([ids])})["logits"][0], seen, penalty)
            assert logits[token] > logits.max() - 1e-3, f"token {index}"
            seen.add(token)
            ids = [token]


def penalized(logits, seen, penalty):
    is_seen = np.isin(np.arange(len(logits)), list(seen))
    return np.where(is_seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(write_model(tmp_path_factory.mktemp("model")))


def prompt_of(length, seed=0):
    return np.random.default_rng([length, seed]).integers(VOCABULARY, size=length).tolist()


def greedy(generator, prompt, count=None, **options):
    return generator.start(prompt, max_tokens=count, temperature=0, **options)


def take(stream, count):
    return list(itertools.islice(stream, count))


def assert_idle(generator):
    stats = generator.stats()
    assert (stats["running_streams"], stats["waiting_streams"], stats["used_cache_tokens"]) == (0, 0, 0)


# ---- One stream


@pytest.mark.devices("cpu", *slow("vulkan", "swiftshader", "opencl"))
def test_a_conversation_is_greedy_across_pages_and_reuses_its_last_turn(device, reference):
    generator = pumice.Generator(reference.path, device, context=256, max_streams=1)
    prompt = prompt_of(PAGE - 4)
    first = greedy(generator, prompt, 10)
    answer = list(first)
    reference.check(prompt, answer, 10)
    assert (first.finish_reason, first.cached_tokens) == ("length", 0)

    prompt += answer + prompt_of(40)
    second = greedy(generator, prompt, 5)
    reference.check(prompt, list(second), 5)
    assert second.cached_tokens == PAGE + 5  # the answer's last token was never an input
    assert_idle(generator)


@on_cpu
@pytest.mark.parametrize("length", [1, 2, PAGE, PAGE + 1, 512, 513, 1100])
def test_prompts_end_anywhere_in_a_page_or_chunk(device, reference, length):
    generator = pumice.Generator(
        reference.path, "cpu://?checked=1", max_streams=1, context=1200
    )  # whose fresh pages hold NaN
    reference.check(prompt_of(length), list(greedy(generator, prompt_of(length), 4)), 4)


@on_cpu
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_architecture_generates_and_its_window_slides(device, tmp_path, model_type):
    window = {"sliding_window": 20} if model_type in ("mistral", "phi3") else {}
    reference = Reference(write_model(tmp_path, model_type, **window))
    generator = pumice.Generator(tmp_path, device)
    streams = [greedy(generator, prompt_of(length), 70) for length in (5, 100)]
    for length, stream in zip((5, 100), streams, strict=True):
        reference.check(prompt_of(length), list(stream), 70)


@on_cpu
def test_a_stream_ends_at_a_stop_token_its_count_or_the_context(device, reference):
    generator = pumice.Generator(reference.path, device, context=70)
    whole = greedy(generator, prompt_of(30))
    tokens = take(whole, 39)
    assert whole.finish_reason is None
    tokens += whole
    reference.check(prompt_of(30), tokens, 40)
    assert whole.finish_reason == "length"

    stopped = greedy(generator, prompt_of(30), stop_tokens={tokens[9], tokens[20]})
    assert list(stopped) == tokens[: min(tokens.index(tokens[9]), tokens.index(tokens[20]))]
    stopped.close()
    assert (stopped.finish_reason, list(stopped)) == ("stop", [])

    empty = greedy(generator, [1], 0)
    assert (list(empty), empty.finish_reason) == ([], "length")
    assert len(list(greedy(generator, prompt_of(69), 10**30))) == 1
    assert_idle(generator)


# ---- Prefixes


@on_cpu
def test_a_prefix_is_shared_up_to_the_first_token_that_differs(device, reference):
    generator = pumice.Generator(reference.path, device)
    base = prompt_of(200)
    running = greedy(generator, base, 300)
    tokens = take(running, 3)
    for common in (0, 1, PAGE - 1, PAGE, PAGE + 1, 150):
        prompt = [*base[:common], (base[common] + 1) % VOCABULARY, *base[common + 1 :]]
        stream = greedy(generator, prompt, 3)
        reference.check(prompt, list(stream), 3)
        assert stream.cached_tokens == common
    reference.check(base, tokens + list(running), 300)
    again = greedy(generator, base, 3)
    assert (list(again), again.cached_tokens) == (tokens, 199)


@on_cpu
def test_streams_that_start_together_compute_their_common_start_once(device, reference):
    generator = pumice.Generator(reference.path, device)
    prompts = [[*prompt_of(140), end, 7] for end in range(4)]
    streams = [greedy(generator, prompt, 3) for prompt in prompts]
    for prompt, stream in zip(prompts, streams, strict=True):
        reference.check(prompt, list(stream), 3)
    assert [stream.cached_tokens for stream in streams] == [0, 140, 140, 140]


# ---- Several streams


@pytest.mark.devices("cpu", "vulkan")
def test_streams_join_and_leave(device, reference):
    generator = pumice.Generator(reference.path, device, context=128, max_streams=3)
    jobs = [(prompt_of(length), count) for length, count in [(20, 50), (9, 4), (18, 8), (1, 3)]]
    jobs.append((jobs[0][0][:12] + prompt_of(3), 6))
    streams, tokens = [], []
    for prompt, count in jobs:
        streams.append(greedy(generator, prompt, count, repetition_penalty=1.5))
        tokens.append(take(streams[-1], 2))
    for (prompt, count), stream, first in zip(jobs, streams, tokens, strict=True):
        reference.check(prompt, first + list(stream), count, penalty=1.5)
    assert generator.stats()["steps"] <= 52
    assert streams[-1].cached_tokens == 12
    assert_idle(generator)


@pytest.mark.devices(*slow("vulkan"))
def test_rows_of_padding_that_read_nan_spoil_no_other(device, tmp_path):
    reference = Reference(write_model(tmp_path, "qwen3_moe"))
    generator = pumice.Generator(tmp_path, f"{device}?checked=1", context=128, max_streams=4)
    for token, stream in enumerate([greedy(generator, [token], 4) for token in range(3)]):
        reference.check([token], list(stream), 4)


@on_cpu
def test_a_long_prompt_joins_in_small_parts(device, reference):
    generator = pumice.Generator(reference.path, device)
    flowing = greedy(generator, prompt_of(3), 1000)
    tokens = take(flowing, 3)
    joining = greedy(generator, prompt_of(2200), 3)
    for _ in range(800):
        before = generator.stats()["steps"]
        tokens.append(next(flowing))
        assert generator.stats()["steps"] - before <= 2
    assert generator.stats()["running_streams"] == 1
    reference.check(prompt_of(2200), list(joining), 3)
    reference.check(prompt_of(3), tokens, 803)


@on_cpu
@pytest.mark.parametrize("seed", [0, *slow(1, 2, 3)])
def test_any_order_of_reading_gets_through_a_cache_that_is_short(device, reference, seed):
    random = np.random.default_rng(seed)
    generator = pumice.Generator(reference.path, "cpu://?checked=1", max_streams=3, cache_tokens=6 * PAGE)
    assert generator.context == 6 * PAGE
    prompts = [prompt_of(100)[: random.integers(100)] + prompt_of(random.integers(1, 20), i) for i in range(6)]
    counts = [260, 260, *random.integers(1, 100, 4).tolist()]
    streams = [greedy(generator, prompt, count) for prompt, count in zip(prompts, counts, strict=True)]
    tokens = [[] for _ in streams]
    for index in [5, *random.integers(6, size=20)]:
        tokens[index] += take(streams[index], random.integers(30))
    for index in random.permutation(6):
        reference.check(prompts[index], tokens[index] + list(streams[index]), counts[index])
    assert generator.stats()["preemptions"] > 0
    assert_idle(generator)


@on_cpu
def test_a_stream_that_nobody_reads_pauses_and_gives_way(device, reference):
    generator = pumice.Generator(reference.path, device, max_streams=1)
    unread = greedy(generator, prompt_of(4), 300)
    reference.check(prompt_of(5), list(greedy(generator, prompt_of(5), 3)), 3)
    assert generator.stats()["generated_tokens"] == 256 + 3
    reference.check(prompt_of(4), list(unread), 300)


@on_cpu
def test_threads_share_steps_and_get_what_they_would_alone(device, reference):
    generator = pumice.Generator(reference.path, device, max_streams=8)

    def start(index):
        options = [{}, {"top_k": 5}, {"top_p": 0.8}, {"top_k": 200, "repetition_penalty": 1.3}, {"temperature": 0}]
        return generator.start(prompt_of(3 + index), max_tokens=40, seed=index, **options[index % 5])

    def read(index, stream):
        with stream:
            return take(stream, 40 if index % 3 else 7)

    alone = [read(index, start(index)) for index in range(12)]
    before = generator.stats()["steps"]
    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(read, range(12), [start(index) for index in range(12)])) == alone
    assert generator.stats()["steps"] - before < before / 2
    assert_idle(generator)


@pytest.mark.devices("cpu", *slow("vulkan"))
def test_after_warming_up_nothing_is_compiled(device, reference):
    generator = pumice.Generator(reference.path, device, context=600, max_streams=5)
    generator.warm_up()
    recordings = generator.stats()["recordings"]
    streams = []
    for index, length in enumerate([590, 1, 2, 33, 129, 5, 40, 260]):
        options = {"top_k": [0, 3, 200][index % 3], "top_p": [1, 0.5][index % 2], "repetition_penalty": 1 + index}
        streams.append(generator.start(prompt_of(590)[:length], max_tokens=9, **options))
        take(streams[-1], index % 3)
    for stream in streams:
        list(stream)
    list(greedy(generator, prompt_of(300), 2))
    assert generator.stats()["recordings"] == recordings


@on_cpu
def test_memory_is_flat_over_many_requests(device, reference):
    opened = pumice.get_device(device, cache=False)
    generator = pumice.Generator(reference.path, opened, context=256)
    used = []
    for turn in range(4):
        for stream in [generator.start(prompt_of(70, 100 * turn + i), max_tokens=4) for i in range(50)]:
            list(stream)
        used.append(opened.memory_stats()["reserved_bytes"])
    assert used[1] == used[3]
    assert_idle(generator)
    del generator, stream
    assert opened.memory_stats()["live_bytes"] == 0


# ---- Sampling


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """By sorting, as transformers does."""
    weights = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-logits)
    if 0 < top_k < len(logits):
        weights[logits < logits[order[top_k - 1]]] = 0
    if top_p < 1:
        before = np.cumsum(weights[order]) - weights[order]
        weights[order[1:][before[1:] >= top_p * weights.sum()]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


def assert_drawn_from(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    expected = probabilities * len(tokens)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    is_rare = expected < 5
    counts, expected = (np.append(x[~is_rare], x[is_rare].sum() + 1e-9) for x in (counts, expected))
    assert ((counts - expected) ** 2 / np.maximum(expected, 5)).sum() < len(counts) + 5 * math.sqrt(2 * len(counts))


LOGITS = np.random.default_rng(1).normal(3, 2, 700)
SETTINGS = [
    {},
    {"temperature": 0.5},
    {"temperature": 1e-40},
    {"temperature": 1e9, "top_k": 7},
    {"top_k": 1},
    {"top_k": 128, "temperature": 5},
    {"top_k": 129, "temperature": 5},
    {"top_k": 10**6, "min_p": 0.1},
    {"top_p": 0.6},
    {"top_p": 0.4, "temperature": 9},
    {"top_p": 0},
    {"min_p": 1},
    {"top_k": 12, "top_p": 0.7, "temperature": 2},
    {"top_k": 200, "top_p": 0.5, "temperature": 3},
    {"top_p": 0.9, "min_p": 0.3, "temperature": 2},
]


@pytest.fixture(scope="module")
def fixed_logits(tmp_path_factory):
    return write_fixed_logits(tmp_path_factory.mktemp("fixed"), LOGITS)


@pytest.fixture(scope="module")
def cpu_sampler(fixed_logits):
    return pumice.Generator(fixed_logits, "cpu", context=256)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_tokens_have_the_distribution_of_transformers(cpu_sampler, settings):
    streams = [cpu_sampler.start([0], max_tokens=100, seed=seed, **settings) for seed in range(32)]
    assert_drawn_from([token for stream in streams for token in stream], distribution(LOGITS, **settings))


@pytest.mark.devices("vulkan", *slow("swiftshader", "opencl"))
def test_a_gpu_draws_the_same_tokens_as_the_cpu(device, fixed_logits, cpu_sampler):
    def draw(generator):
        streams = [generator.start([0], max_tokens=6, seed=2**63 + i, **one) for i, one in enumerate(SETTINGS)]
        return [list(stream) for stream in streams]

    assert draw(pumice.Generator(fixed_logits, device, context=64, max_streams=16)) == draw(cpu_sampler)


def test_a_seed_fixes_the_tokens_and_none_does_not(cpu_sampler):
    draws = [tuple(cpu_sampler.start([0], max_tokens=30, seed=seed)) for seed in (1, 1, 2, 1 + 2**32, None, None)]
    assert draws[0] == draws[1]
    assert len(set(draws)) == 5


@on_cpu
def test_greedy_takes_the_first_of_equals_and_penalties_cover_the_prompt(device, tmp_path):
    logits = np.full(70, -9.0)
    logits[[3, 40, 69, 32, 31]] = [2, 2, 1.5, -1, -1.5]
    generator = pumice.Generator(write_fixed_logits(tmp_path, logits), device)
    assert list(greedy(generator, [0], 2)) == [3, 3]
    assert list(greedy(generator, [3, 0], 4, repetition_penalty=2)) == [40, 69, 3, 3]
    generator = pumice.Generator(write_fixed_logits(tmp_path / "negative", logits - 3), device)
    assert list(greedy(generator, [40], 4, repetition_penalty=5)) == [3, 69, 32, 31]


@on_cpu
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_no_numbers_fail_their_stream_alone(device, tmp_path, temperature):
    config = tiny_config(vocab_size=VOCABULARY)
    tensors = random_tensors(config)
    reference = Reference(write_folder(tmp_path / "whole", config, tensors))
    tensors["model.embed_tokens.weight"][VOCABULARY - 1, 0] = np.nan
    generator = pumice.Generator(write_folder(tmp_path / "spoiled", config, tensors), device)
    good, bad = greedy(generator, [1], 5), generator.start([VOCABULARY - 1], temperature=temperature)
    for _ in range(2):
        with pytest.raises(pumice.ModelError, match="logits at position 0 are NaN"):
            next(bad)
    reference.check([1], list(good), 5)
    assert bad.finish_reason is None
    assert_idle(generator)


# ---- Cancelling and failing


@on_cpu
def test_closing_or_dropping_a_stream_frees_its_place(device, reference):
    generator = pumice.Generator(reference.path, device, max_streams=2)
    closed, dropped, waiting = (greedy(generator, prompt_of(length)) for length in (3, 4, 5))
    take(dropped, 5)
    assert generator.stats()["waiting_streams"] == 1
    closed.close()
    waiting.close()
    del dropped
    assert (list(closed), closed.finish_reason, waiting.finish_reason) == ([], "cancelled", "cancelled")
    assert_idle(generator)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=2**20)


@on_cpu
def test_another_thread_closes_a_stream_that_is_being_waited_for(device, long_model, reference):
    generator = pumice.Generator(long_model, device, context=2**19, max_streams=1)
    endless, queued = greedy(generator, [1] * 500_000), greedy(generator, [2])
    with ThreadPoolExecutor(2) as threads:
        results = [threads.submit(list, stream) for stream in (endless, queued)]
        while generator.stats()["steps"] < 2:
            time.sleep(0.001)
        queued.close()
        endless.close()
        assert [result.result() for result in results] == [[], []]
    reference.check([1] * 600, list(greedy(generator, [1] * 600, 3)), 3)


@on_cpu
def test_ctrl_c_closes_its_own_stream_and_spares_the_others(device, long_model, reference):
    generator = pumice.Generator(long_model, device, context=2**19)
    other, endless = greedy(generator, prompt_of(9), 20), greedy(generator, [1] * 500_000)
    with signal_after(0.05), pytest.raises(KeyboardInterrupt):
        next(endless)
    assert endless.finish_reason == "cancelled"
    reference.check(prompt_of(9), list(other), 20)
    assert_idle(generator)


@pytest.mark.devices("vulkan")
def test_a_step_that_finds_no_memory_fails_its_stream_and_spoils_nothing(device, reference):
    limit = 8 << 20
    opened = pumice.get_device(f"{device}?max_memory_bytes={limit}", cache=False)
    generator = pumice.Generator(reference.path, opened, context=64, max_streams=1, cache_tokens=256, gpu_layers=2)
    first = list(greedy(generator, [5], 4))
    opened.trim()
    ballast = pumice.asarray(np.zeros(limit - opened.memory_stats()["live_bytes"] - 256, np.uint8), opened)
    with pytest.raises(pumice.DeviceError, match="out of memory"):
        next(greedy(generator, [5, *first]))
    del ballast
    stream = greedy(generator, [5, *first], 4)
    reference.check([5], first + list(stream), 8)
    assert stream.cached_tokens == 4


LEAVES_THREADS_BEHIND = """
import os, sys, threading, time, warnings
import pumice

generator = pumice.Generator(*sys.argv[1:], context=2**17, max_streams=1)
streams = [generator.start([1], temperature=0) for _ in range(3)]
for stream in streams:
    threading.Thread(target=list, args=[stream], daemon=True).start()
while generator.stats()["generated_tokens"] < 20:
    time.sleep(0.01)
warnings.simplefilter("ignore", DeprecationWarning)
if os.fork() == 0:
    try:
        next(generator.start([1]))
    except pumice.Error as error:
        print(error, flush=True)
    del generator, streams, stream
    os._exit(0)
os.wait()
"""


@pytest.mark.devices("cpu", *slow("vulkan", "opencl"))
def test_a_process_forks_and_exits_while_threads_generate(device, long_model):
    command = [sys.executable, "-c", LEAVES_THREADS_BEHIND, long_model, device]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "was in use when this process was forked" in result.stdout


# ---- Layers on the CPU


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("gpu_layers", [0, *slow(1)])
def test_some_layers_run_on_the_cpu(device, reference, gpu_layers):
    generator = pumice.Generator(reference.path, device, context=128, max_streams=2, gpu_layers=gpu_layers)
    assert (generator.stats()["gpu_layers"], generator.device.uri) == (gpu_layers, device)
    prompts = [prompt_of(20), prompt_of(20)[:10] + prompt_of(5)]
    for prompt, stream in [(prompt, greedy(generator, prompt, 5)) for prompt in prompts]:
        reference.check(prompt, list(stream), 5)


@pytest.mark.devices("vulkan")
def test_layers_that_do_not_fit_go_to_the_cpu(device, tmp_path, caplog):
    reference = Reference(write_model(tmp_path, num_hidden_layers=6))
    with caplog.at_level(logging.WARNING, "pumice"):
        generator = pumice.Generator(tmp_path, f"{device}?max_memory_bytes={5 << 20}", max_streams=1)
    assert "5 of the 6 layers run on the CPU" in caplog.text
    assert (generator.stats()["gpu_layers"], generator.context) == (1, 4096)
    reference.check([1], list(greedy(generator, [1], 3)), 3)


# ---- Mistakes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 4097}, "the model's limit of 4096"),
        ({"context": 1}, "context is 1"),
        ({"context": 1.5}, "context takes an integer"),
        ({"context": 200, "cache_tokens": 100}, "must hold a context of 200"),
        ({"cache_tokens": 10**30}, "too large for cpu"),
        ({"max_streams": 0}, "from 1 to 256"),
        ({"gpu_layers": -1}, "gpu_layers is -1"),
        ({"quantize": "q3"}, "quantize is"),
    ],
)
def test_a_bad_option_is_refused(reference, options, message):
    with pytest.raises(pumice.InputError, match=message):
        pumice.Generator(reference.path, "cpu", **options)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "no tokens"),
        ([0] * 256, {}, "256 tokens, which leaves no room in a context of 256"),
        ([700], {}, "has the token 700"),
        ([-1], {}, "has the token -1"),
        ([2**40], {}, "beyond any vocabulary"),
        ("hello", {}, "not text"),
        (np.zeros((1, 3), int), {}, "flat sequence"),
        ([0.5], {}, "flat sequence"),
        ([0], {"stop_tokens": [700]}, "stop_tokens has the token 700"),
        ([0], {"max_tokens": -1}, "max_tokens is -1"),
        ([0], {"temperature": math.nan}, "temperature is nan"),
        ([0], {"temperature": "hot"}, "takes a number"),
        ([0], {"top_k": -1}, "top_k is -1"),
        ([0], {"top_p": 1.5}, "top_p is 1.5"),
        ([0], {"min_p": -0.1}, "min_p is -0.1"),
        ([0], {"repetition_penalty": 0}, "repetition_penalty is 0"),
        ([0], {"seed": 0.5}, "seed takes an integer"),
    ],
)
def test_a_bad_request_is_refused(cpu_sampler, prompt, options, message):
    with pytest.raises(pumice.InputError, match=message):
        cpu_sampler.start(prompt, **options)
