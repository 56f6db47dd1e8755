"""Whole networks: PyTorch's dynamic exports by both of its exporters."""

import functools

import numpy as np
import pytest

import pumice

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48, "vocab_size": 50}
TEXT_MODELS = {
    "Bert": {},
    "Roberta": {},
    "GPT2": {"use_cache": False},
    "Llama": {"use_cache": False, "num_key_value_heads": 1},
}


def text_model(name):
    import torch
    import transformers

    class Text(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = getattr(transformers, f"{name}Config")(**SMALL, **TEXT_MODELS[name])
            self.model = transformers.AutoModel.from_config(config)

        def forward(self, tokens, mask):
            return self.model(input_ids=tokens, attention_mask=mask)[0]

    def inputs(batch, length):
        return torch.randint(3, 50, (batch, length)), (
            torch.arange(length) < length - torch.arange(batch)[:, None]
        ).long()

    return Text(), inputs, {"tokens": (0, 1), "mask": (0, 1)}


def segmenter():
    import torch
    from torch import nn

    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish(), nn.MaxPool2d(3, 2, 1)),
                *(nn.ReflectionPad2d(1), nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8), nn.SiLU()),
                *(nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.InstanceNorm2d(4, affine=True), nn.Upsample(scale_factor=2)),
            )

        def forward(self, image):
            values, gates = nn.functional.interpolate(self.layers(image), image.shape[2:], mode="bilinear").chunk(2, 1)
            return (
                torch.cat([values * nn.functional.adaptive_avg_pool2d(gates, 1), image], 1).flatten(2).transpose(1, 2)
            )

    return Segmenter(), lambda batch, size: (torch.randn(batch, 3, 32 + size, 40 + 3 * size),), {"image": (0, 2, 3)}


@functools.cache
def export(name, dynamo, folder):
    import torch

    torch.manual_seed(0)
    module, inputs, axes = segmenter() if name == "Segmenter" else text_model(name)
    if dynamo:
        options = {"dynamic_shapes": [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()]}
    else:
        options = {"dynamic_axes": {port: {axis: f"size{axis}" for axis in each} for port, each in axes.items()}}
    path = folder / f"{name}-{dynamo}.onnx"
    torch.onnx.export(
        module.eval(), inputs(2, 7), path, input_names=list(axes), dynamo=dynamo, verbose=False, **options
    )
    return path, [(given, module(*given).detach().numpy()) for given in (inputs(2, 7), inputs(3, 12), inputs(1, 1))]


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", [*TEXT_MODELS, "Segmenter"])
def test_a_dynamic_export_is_compiled_once(tmp_path_factory, device, name, dynamo):
    path, runs = export(name, dynamo, tmp_path_factory.getbasetemp())
    model = pumice.load(path, device)
    for inputs, expected in runs:
        [actual] = model.run(*(tensor.numpy() for tensor in inputs)).values()
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)
    assert model.stats()["specializations"] == 1
