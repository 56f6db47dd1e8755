"""safetensors, PEFT, transformers' Trainer and mixtures of experts, and Lightning, on the device."""

import copy
import subprocess
import sys

import networks
import pytest
import torch
from networks import assert_matches

pytestmark = pytest.mark.devices("cpu")
on_a_gpu_too = pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))


@pytest.mark.parametrize("name", ["pumice", "pumice:0"])
def test_safetensors(name, lazy, tmp_path):
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import load_file, save_file

    tensors = {"a": torch.randn(30, 4), "b": torch.randn(3).bfloat16(), "c": torch.tensor(True), "d": torch.ones(0)}
    path = tmp_path / "x.safetensors"
    save_file({key: it.to(lazy) for key, it in tensors.items()}, path, {"note": "kept"})
    loaded = load_file(path, device=name)
    with safe_open(path, "pt", name) as file:
        assert (file.metadata(), file.keys(), file.get_slice("a").get_shape()) == ({"note": "kept"}, [*"abcd"], [30, 4])
        loaded |= {"whole": file.get_tensor("b"), "part": file.get_slice("a")[2:5, 1:]}
        with pytest.raises(SafetensorError):
            file.get_tensor("missing")
    assert {it.device for it in loaded.values()} == {lazy}
    assert_matches(loaded, tensors | {"whole": tensors["b"], "part": tensors["a"][2:5, 1:]}, 0)
    assert load_file(path)["a"].is_cpu


IMPORTS = "from safetensors import safe_open as opened; import safetensors.torch, lightning, transformers.training_args"
ENABLING = "import pumice.torch; pumice.torch.enable_device('cpu')"
USES = """
import torch
safetensors.torch.save_file({"x": torch.ones(2)}, "x.safetensors")
print(opened("x.safetensors", "pt", "pumice").get_tensor("x").device)
print(safetensors.torch.load_file("x.safetensors", "pumice")["x"].device)
print(lightning.Trainer(accelerator="pumice", logger=False).strategy.root_device)
print(transformers.TrainingArguments("out", bf16=True).device)
"""


@pytest.mark.slow
@pytest.mark.parametrize("lines", [(IMPORTS, ENABLING), (ENABLING, IMPORTS)], ids=["device last", "device first"])
def test_the_order_of_imports_does_not_matter(lines, tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", "\n".join([*lines, USES])], cwd=tmp_path, text=True)
    assert printed.split() == ["pumice:0"] * 4


def test_a_version_of_a_library_that_cannot_be_adapted_still_imports(tmp_path, monkeypatch, caplog):
    from pumice.torch._libraries.patching import when_imported

    (tmp_path / "changed_library.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    when_imported({"changed_library": lambda module: module.removed})
    assert __import__("changed_library").answer == 42
    assert "this version of changed_library" in caplog.text


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes)).eval()


@pytest.mark.slow
def test_from_pretrained_and_an_adapter(lazy, tmp_path):
    import peft

    base, ids = small_llama(), torch.randint(64, (2, 5))
    base.save_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )
    expected = adapted(ids).logits
    adapted.to(lazy).save_pretrained(tmp_path / "adapter")
    for name in ("pumice", "cpu"):
        loaded = type(base).from_pretrained(tmp_path / "base", device_map=name)
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        loaded = peft.PeftModel.from_pretrained(loaded, tmp_path / "adapter")
        assert {it.device.type for it in loaded.parameters()} == {name}
        assert_matches(loaded(ids.to(name)).logits, expected)
        assert_matches(loaded.merge_and_unload()(ids.to(name)).logits, expected)


@pytest.mark.slow
@on_a_gpu_too
@pytest.mark.parametrize(("option", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_trainer_of_transformers_in_mixed_precision(option, dtype, lazy, tmp_path, grown):
    from transformers import Trainer, TrainingArguments

    network, seen, losses = small_llama(), set(), []
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(16 * 6).reshape(16, 6) % 11]
    network.lm_head.register_forward_hook(lambda _, __, result: seen.add((result.device.type, result.dtype)))
    for options in ({"use_cpu": True}, {option: True}):
        arguments = TrainingArguments(tmp_path, num_train_epochs=6, learning_rate=2e-2, report_to=[], **options)
        trainer = Trainer(copy.deepcopy(network), arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        losses.append(trainer.evaluate()["eval_loss"])
    assert seen == {("cpu", torch.float32), ("pumice", dtype)}
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert losses[1] < 3
    assert grown["fallbacks"] == {}


@pytest.mark.slow
@on_a_gpu_too
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("32-true", torch.float32, 1e-4), ("bf16-mixed", torch.bfloat16, 1e-2), ("16-mixed", torch.float16, 1e-2)],
)
def test_lightning_resumes_from_a_checkpoint(precision, dtype, tolerance, lazy, tmp_path):
    import lightning
    from lightning_modules import Regressor, batches

    def fit(module, epochs, start=None, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=epochs, default_root_dir=tmp_path, gradient_clip_val=1, **quiet, **options
        )
        trainer.fit(module, batches(), ckpt_path=start)
        return trainer.checkpoint_callback.best_model_path

    expected, resumed = Regressor(), Regressor()
    start = fit(copy.deepcopy(expected), 2, accelerator="pumice", precision=precision)
    end = fit(resumed, 4, start, accelerator="pumice", precision=precision)
    fit(expected, 4, accelerator="cpu")
    assert resumed.seen == {("pumice", dtype)}
    assert_matches(Regressor.load_from_checkpoint(end).state_dict(), expected.state_dict(), tolerance)


@pytest.mark.slow
def test_fabric_and_the_package_of_its_own(lazy):
    import lightning
    import pytorch_lightning

    fabric = lightning.Fabric(accelerator="pumice", precision="bf16-mixed")
    network = fabric.setup_module(torch.nn.Linear(2, 2))
    seen = []
    network.module.register_forward_hook(lambda _, __, result: seen.append((result.device, result.dtype)))
    fabric.backward(network(torch.ones(2, device=fabric.device)).sum())
    assert seen == [(lazy, torch.bfloat16)]
    assert pytorch_lightning.Trainer(accelerator="pumice", logger=False).strategy.root_device == lazy


def grouped_matmul_by_slices(a, b, ends):
    ranges = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    if a.dim() == b.dim():
        return torch.stack([a[:, it] @ b[it] for it in ranges])
    if a.dim() == 3:
        return grouped_matmul_by_slices(b.T, a.mT, ends).T
    return torch.cat([*(a[it] @ b[group] for group, it in enumerate(ranges)), a[ends[-1] :] @ b[0] * 0])


@on_a_gpu_too
@pytest.mark.parametrize(
    "ends", [[0, 1, 1, 2], [5, 5, 30, 37], [700, 701, 1100, 1200], [0, 0, 0, 9], [3, 9, 9, 11, 20]], ids=str
)
@pytest.mark.parametrize("ragged", ["rows", "depth", "columns"])
def test_grouped_matmuls_and_their_gradients(ragged, ends, lazy, grown):
    count, ends = ends[-1], ends[:4]
    shapes = {"rows": [(count, 8), (4, 8, 4)], "depth": [(8, count), (count, 4)], "columns": [(4, 8, 4), (4, count)]}
    factors = [torch.randn(shape) / 2 for shape in shapes[ragged]]

    def run(multiply, a, b):
        result = multiply(a.requires_grad_(), b.requires_grad_())
        return result, torch.autograd.grad(result.sin().sum(), (a, b))

    offsets = torch.tensor(ends, dtype=torch.int32, device=lazy)
    results = run(lambda a, b: torch._grouped_mm(a, b, offsets), *networks.moved(factors, lazy))
    assert_matches(results, run(lambda a, b: grouped_matmul_by_slices(a, b, ends), *factors))
    assert grown["fallbacks"] == {}


EXPERTS = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen2Moe": {"num_experts": 6, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "Qwen3Moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "GptOss": {"num_local_experts": 4, "head_dim": 8},
}


@pytest.mark.slow
@on_a_gpu_too
@pytest.mark.parametrize("name", EXPERTS)
def test_mixtures_of_experts(name, lazy, grown):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4}
    options = {"num_hidden_layers": 1, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}
    config = getattr(transformers, f"{name}Config")(**sizes, **options, **EXPERTS[name])
    network = transformers.AutoModelForCausalLM.from_config(config)
    ours = copy.deepcopy(network).to(lazy)

    def gradients(network, ids):
        network.zero_grad()
        loss = network(ids, labels=ids, output_router_logits=True).loss
        loss.backward()
        return loss, [it.grad for it in network.parameters()]

    for step, ids in enumerate(torch.randint(64, (4, 2, 9))):
        grown.reset()
        assert_matches(gradients(ours, ids.to(lazy)), gradients(network, ids))
        assert grown["fallbacks"] == {}
        assert step < 2 or grown["compilations"] == 0
    for step, ids in enumerate(torch.randint(64, (3, 1, 5))):
        grown.reset()
        options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
        assert_matches(ours.generate(ids.to(lazy), **options), network.generate(ids, **options), 0)
        assert grown["fallbacks"] == {}
        assert step < 2 or grown["compilations"] == 0
