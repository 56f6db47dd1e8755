"""Tensors on the device "pumice": aliasing, laziness, random numbers, checkpoints and errors."""

import concurrent.futures
import contextlib
import copy
import io
import os
import pickle
import random
import signal
import subprocess
import sys

import pytest
import torch
from networks import assert_matches
from torch import nn

import pumice
from matrix import CRASH_STACK

pytestmark = pytest.mark.devices("cpu")


def random_view(x, choose):
    axis = choose.randrange(x.dim())
    views = [
        lambda: x.transpose(axis, choose.randrange(x.dim())),
        lambda: x[(slice(None),) * axis + (slice(choose.randrange(x.shape[axis]), None, choose.randint(1, 3)),)],
        lambda: x.unsqueeze(axis),
        lambda: x.reshape(-1),
        lambda: x.select(axis, choose.randrange(x.shape[axis])) if x.dim() > 1 else x,
        lambda: x.diagonal() if x.dim() > 1 else x.detach(),
    ]
    return choose.choice(views)()


@pytest.mark.parametrize("seed", range(10))
def test_views_alias_as_on_the_cpu(seed, lazy, grown):
    def play(device):
        choose = random.Random(seed)
        tensors = [torch.arange(120.0).reshape(4, 5, 6).to(device).permute(1, 2, 0) + 1]
        for step in range(25):
            tensors.append(random_view(choose.choice(tensors), choose))
            choose.choice([torch.Tensor.add_, torch.Tensor.sub_, torch.Tensor.fill_])(choose.choice(tensors), step)
        return tensors

    assert_matches(play(lazy), play("cpu"))
    assert grown["fallbacks"] == {}


def test_factories_types_and_printing(lazy):
    for make in [
        lambda device: torch.tensor([[1, 2], [3, 4]], device=device),
        lambda device: torch.arange(2, 9, 3, device=device),
        lambda device: torch.linspace(0, 1, 5, device=device).to(torch.bfloat16),
        lambda device: torch.eye(3, device=device, dtype=torch.bool),
        lambda device: torch.full((2,), 2**40 + 1, device=device) // 3,
        lambda device: torch.ones(70, device=device).view(torch.uint8)[:8],
        lambda device: torch.ones(2, device=device).resize_(3).fill_(2).double() / 3,
    ]:
        assert make(lazy).device == lazy
        assert_matches(make(lazy), make("cpu"), tolerance=0)
    assert repr(torch.ones(2, device=lazy) / 4) == "tensor([0.2500, 0.2500], device='pumice:0')"


def test_work_waits_for_a_read_and_changing_numbers_compile_nothing(lazy, grown):
    x = torch.ones(100, device=lazy)
    pumice.torch.mark_step()
    grown.reset()
    y = (x * 3).sin() + 1
    assert (grown["traced_ops"], grown["compilations"]) == (3, 0)
    del y
    for number in (0.5, 2.0, 0.0, 1.0, -7.25):
        assert (x * number + 0.125).sum().item() == pytest.approx(100 * number + 12.5)
    assert (grown["compilations"], grown["cache_hits"]) == (1, 4)


def test_changing_sizes_stop_compiling(lazy, grown):
    for length in range(5, 40):
        x = torch.randn(3, length, 4)
        assert_matches((x.to(lazy).flatten(0, 1)[1:] * 2).sum(1), (x.flatten(0, 1)[1:] * 2).sum(1))
    assert grown["compilations"] <= 4


def test_code_that_never_reads_runs_in_bounded_memory(lazy, device):
    total, peak = torch.zeros(1 << 20, device=lazy), 0
    for _ in range(200):  # 800 MB, if all were kept
        total += torch.ones(1 << 20).to(lazy)
        peak = max(peak, pumice.get_device(device).memory_stats()["live_bytes"])  # which runs nothing
    assert peak < 500 << 20
    assert total[5].item() == 200


@pytest.mark.devices("cpu", "vulkan")
def test_random_numbers_follow_the_seed_wherever_graphs_are_cut(lazy, grown):
    def draw(between):
        torch.manual_seed(3)
        normal = torch.randn(5000, device=lazy)
        between()
        return normal.cpu(), torch.randn(5000, device=lazy).cpu(), torch.randint(3, 7, (5000,), device=lazy).cpu()

    first, second, integers = draw(lambda: None)
    assert_matches(draw(pumice.torch.mark_step), (first, second, integers), tolerance=1e-6)
    assert_matches(torch.stack([first.mean(), first.std(), (first * second).mean()]), torch.tensor([0.0, 1, 0]), 0.05)
    assert integers.unique().tolist() == [3, 4, 5, 6]
    with torch.random.fork_rng(device_type="pumice"):
        inside = torch.rand(4, device=lazy)
    assert torch.equal(inside, torch.rand(4, device=lazy))
    assert grown["fallbacks"] == {}


def test_an_operator_without_a_lowering_warns_once(lazy, grown):
    library, x = torch.library.Library("only_on_cpu", "DEF"), torch.rand(4)
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    with pytest.warns(UserWarning, match="twice") as caught:
        for _ in range(2):
            assert_matches(torch.ops.only_on_cpu.twice(x.to(lazy)), x * 2)
    assert len(caught) == 1
    assert list(grown["fallbacks"].values()) == [2]


def test_checkpoints_name_no_device_and_copies_are_independent(lazy):
    layer, file = nn.Linear(30, 20).to(lazy), io.BytesIO()
    twin = copy.deepcopy(layer)
    torch.save({"state": layer.state_dict(), "row": layer.weight.detach()[1]}, file)
    nn.init.zeros_(layer.weight)
    assert b"pumice" not in file.getvalue()
    for place in (None, "pumice"):
        loaded = torch.load(io.BytesIO(file.getvalue()), place)
        assert loaded["row"].device.type == (place or "cpu")
        assert_matches((loaded["state"], loaded["row"]), (twin.state_dict(), twin.weight[1]), tolerance=0)
    assert twin.weight.abs().sum() > 0
    assert_matches(pickle.loads(pickle.dumps(twin.weight)), twin.weight, tolerance=0)
    assert twin.weight.untyped_storage().new().device == lazy


def test_pinned_loaders(lazy):
    for batch, expected in zip(
        torch.utils.data.DataLoader(torch.arange(4.0), 2, pin_memory=True), [[0, 1], [2, 3]], strict=True
    ):
        assert batch.to(lazy, non_blocking=True).to("cpu", non_blocking=True).tolist() == expected


@pytest.mark.devices("vulkan")
def test_tensors_survive_a_switch_of_device(lazy):
    ran, waiting = torch.ones(100).to(lazy), torch.ones(100, device=lazy) * 2
    pumice.torch.enable_device("cpu")
    assert (ran + waiting).sum().item() == 300


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda x: x + x[:, :2], "must match"),
        (lambda x: x @ x, "cannot be multiplied"),
        (lambda x: x.view(5), "invalid"),
        (lambda x: x @ x.t().double(), "same dtype"),
        (lambda x: x + torch.ones(2, 3), "same device"),
        (lambda x: torch.ones(2, 3).add_(x), "same device"),
        (lambda x: torch.cat([x, torch.ones(2, 3)]), "same device"),
        (lambda x: x.long().add_(0.5), "can't be cast"),
        (lambda x: x[:1].expand(2, 3).add_(1), "single memory location"),
    ],
)
def test_mistakes_are_raised_at_once_forward_and_backward(mistake, complaint, lazy):
    x = torch.ones(2, 3, device=lazy)
    with pytest.raises(RuntimeError, match=complaint):
        mistake(x)
    y = x.clone().requires_grad_() * 2
    y.register_hook(mistake)
    with pytest.raises(RuntimeError, match=complaint):
        y.backward(x.clone())


@pytest.mark.parametrize("where", ["tensor", "accumulated", "node", "node before", "module"])
def test_an_exception_in_a_gradient_hook_is_raised(where, lazy):
    def hook(*_):
        raise KeyError(where)

    layer = nn.Linear(2, 2).to(lazy)
    if where == "module":
        layer.register_full_backward_hook(hook)
    y = layer(torch.ones(1, 2, device=lazy, requires_grad=True))
    {
        "tensor": y.register_hook,
        "accumulated": layer.bias.register_post_accumulate_grad_hook,
        "node": y.grad_fn.register_hook,
        "node before": y.grad_fn.register_prehook,
        "module": id,
    }[where](hook)
    with pytest.raises(KeyError, match=where):
        y.sum().backward()


@pytest.mark.devices("cpu", "vulkan")
def test_an_index_out_of_range_spoils_only_what_depends_on_it(lazy):
    table = torch.arange(100.0, device=lazy)
    good, bad = table[torch.tensor([1, -1])], table[torch.tensor([1, 100])]
    assert good.tolist() == [1, 99]
    with pytest.raises(pumice.InputError, match="out of range"):
        (bad + 1).cpu()
    assert table.sum().item() == 4950


BAD_INDICES = {
    "embedding": lambda x, bad: nn.functional.embedding(bad, x),
    "index_select": lambda x, bad: x.index_select(0, bad)[0],
    "index_fill": lambda x, bad: x.index_fill(0, bad, 1),
    "gather": lambda x, bad: x.gather(0, bad[:, None]),
    "index": lambda x, _: x[torch.arange(4, device=x.device)],
    "max_unpool2d": lambda x, bad: nn.functional.max_unpool2d(x[:2, :1, None], 5 - bad.view(2, 1, 1), 2),
    "index_copy": lambda x, bad: x.index_copy(0, -bad, x[:2]),
    "binary_cross_entropy": lambda x, bad: nn.functional.binary_cross_entropy(x[0, :2] / 2, bad.float()),
    "multinomial": lambda x, _: torch.multinomial(-x, 1),
}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_out_of_range_names_its_operator_and_its_writes_are_undone(name, lazy):
    x, total = torch.ones(3, 4, device=lazy), torch.zeros(2, device=lazy)
    total += 1
    with pytest.raises(pumice.InputError, match=f"^{name}: "):
        total += BAD_INDICES[name](x, torch.tensor([0, 2]).to(lazy) + 1).sum()
        total *= 2
        pumice.torch.mark_step()
    assert total.tolist() == [1, 1]


def test_function_transforms(lazy):
    jacobian, x = torch.func.jacrev(lambda x: nn.functional.dropout(x, 1e-9).square().sum(1)), torch.randn(2, 3)
    assert_matches(jacobian(x.to(lazy)), jacobian(x))


def test_a_loss_that_has_failed_gives_no_gradients(lazy):
    scores = torch.ones(2, 3, device=lazy, requires_grad=True)
    loss = nn.functional.cross_entropy(scores, torch.tensor([0, 2]).to(lazy) + 1)
    for use in (loss.item, loss.backward):
        with pytest.raises(pumice.InputError, match="cross_entropy"):
            use()
    assert scores.grad is None


def test_a_random_state_from_the_first_release_is_a_seed(lazy):
    def draw(seed, count):
        torch.pumice.set_rng_state(torch.tensor([seed, count]).view(torch.uint8))
        return torch.rand(4, device=lazy).tolist()

    assert draw(-5, 7) == draw(-5, 7) != draw(-5, 8)


@pytest.mark.devices("vulkan")
def test_running_out_of_memory_in_backward_is_an_error(device):
    pumice.torch.enable_device(f"{device}?max_memory_bytes=4000000")
    x = torch.ones(2000, device="pumice", requires_grad=True)
    y = x[:, None] * x
    y.register_hook(lambda gradient: print(gradient.sum().item()))
    with pytest.raises(pumice.DeviceError) as caught:
        y.sum().backward()
    assert caught.value.reason == "out of memory"
    del y, caught
    assert x.sum().item() == 2000


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan", "swiftshader", "opencl")
@pytest.mark.parametrize(
    "scenario",
    ["live_tensors", "compute_from_atexit", "thread_still_training", "thread_still_compiling", "forked_loader"],
)
def test_the_process_ends_cleanly(scenario, device):
    script = __file__.replace("test_torch_device", "exit_scenarios")
    command, environment = [sys.executable, script, scenario, device], {**os.environ, "LD_PRELOAD": str(CRASH_STACK)}
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert (result.returncode, result.stdout) == (7, "done\n")
    assert result.stderr == ""


def test_updates_of_whole_lists_reach_views_and_autograd(lazy, grown):
    def update(device):
        base, lone = torch.arange(6.0).to(device), torch.ones(2, dtype=torch.float16).to(device)
        torch._foreach_add_([base[1::2], lone], [base[:3].clone(), lone], alpha=-0.5)
        torch._foreach_mul_([base[:4], lone], 3)
        return base, lone

    for got, expected in zip(update(lazy), update("cpu"), strict=True):
        assert torch.equal(got.cpu(), expected)
    assert not grown["fallbacks"]
    saved = torch.ones(2, device=lazy)
    loss = (torch.ones(2, device=lazy, requires_grad=True) * saved).sum()
    torch._foreach_mul_([saved], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_([saved], [saved, saved])


@pytest.mark.parametrize(
    "name", ["add", "mul", "div", "maximum", "clamp_max", "pow", "lerp", "addcdiv", "sqrt", "norm"]
)
def test_operators_on_lists(name, lazy, grown):
    def apply(device):
        torch.manual_seed(0)
        a, b, c = ([(torch.rand(shape) + 1).to(device) for shape in [(3, 2), (), (0,)]] for _ in range(3))
        a[0], numbers = a[0].t(), [2, 0.5, 3]
        b[0], c[0] = b[0].view(2, 3), c[0].view(2, 3)
        fixed = {"lerp": [b], "addcdiv": [b, c]}.get(name, [])
        last = {"sqrt": [[]], "norm": [[], [1]], "addcdiv": [[], [2], [numbers]]}.get(name, [[c], [1.5], [numbers]])
        results = [getattr(torch, f"_foreach_{name}")(a, *fixed, *it) for it in last]
        for it in last if name != "norm" else ():
            getattr(torch, f"_foreach_{name}_")(a, *fixed, *it)
        return results, a

    assert_matches(apply(lazy), apply("cpu"))
    assert not grown["fallbacks"]


def test_a_long_chain_of_values_is_freed(lazy, monkeypatch):
    from pumice.torch._device.session import session

    monkeypatch.setattr(session, "max_calls", 1 << 20)
    pumice.torch.mark_step()
    before = torch.pumice.memory_allocated()
    x = torch.ones(80).to(lazy)
    for _ in range(100_000):
        x = x.neg()
    assert torch.pumice.memory_allocated() > before
    del x
    assert torch.pumice.memory_allocated() <= before
    pumice.torch.mark_step()


@pytest.mark.devices("cpu", "vulkan")
def test_an_update_in_place_spares_what_else_reads_the_old_values(lazy):
    x, y = torch.ones(300).to(lazy), torch.ones(300).to(lazy)
    twin, later = x.clone(), y.flip(0) * 2
    x += 1
    y += 1
    assert [it.sum().item() for it in (x, twin, y, later)] == [600, 300, 600, 600]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_views_are_checked_and_are_inference_tensors_as_on_the_cpu(mode, lazy):
    def views(device):
        normal = torch.arange(12.0).to(device)
        with mode():
            inner = normal + 1
            made = [normal.view(3, -1), inner.view(2, 6).t()]
        return [*made, inner.view(1, 12, 1), inner[2:].as_strided((2, 2), (3, 1)), inner[2:].as_strided((2,), (1,), 0)]

    for got, expected in zip(views(lazy), views("cpu"), strict=True):
        assert (got.is_inference(), got.stride()) == (expected.is_inference(), expected.stride())
        assert got.tolist() == expected.tolist()
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.ones(4, device=lazy).as_strided((2, 2), (3, 1))


def test_threads_record_and_read_at_once(lazy):
    def count(step):
        total = torch.zeros(100).to(lazy)
        for turn in range(1, 60):
            total += step
            assert turn % 3 or total[turn].item() == turn * step

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(count, [1, 2, 3]))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer that sends signals")
def test_an_interrupted_update_in_place_loses_nothing(lazy):
    def interrupt(*_):
        raise KeyboardInterrupt

    x, unit = torch.ones(1024, 1024).to(lazy), torch.eye(1024).to(lazy)
    before = signal.signal(signal.SIGALRM, interrupt)
    for turn, delay in enumerate([0, 0.02], 2):
        y = x
        for _ in range(30):
            y = y @ unit
        x.copy_(y + 1)
        del y
        with pytest.raises(KeyboardInterrupt) if delay else contextlib.nullcontext():
            signal.setitimer(signal.ITIMER_REAL, delay)
            torch.pumice.synchronize()
        assert x.cpu().eq(turn).all()
    signal.signal(signal.SIGALRM, before)
