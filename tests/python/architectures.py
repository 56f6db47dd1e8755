"""T5, DETR and VITS (which a Piper voice is), exported from transformers by PyTorch's TorchScript exporter.

The default tests have no PyTorch, so they read tiny exports with seeded weights from `tiny/`. To make those again:
./dev exec python tests/python/architectures.py
"""

import gzip
import io
from pathlib import Path

import onnx

TINY = Path(__file__).parent / "tiny"


def export(model, forward, inputs, open_axes):
    """`forward` takes the model and then the inputs, and gives tensors by name."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *given):
            return tuple(forward(self.model, *given).values())

    wrapper, file = Wrapper().eval(), io.BytesIO()
    with torch.no_grad():
        names = {"input_names": list(inputs), "output_names": list(forward(model, *inputs.values()))}
        torch.onnx.export(
            wrapper, tuple(inputs.values()), file, dynamo=False, opset_version=17, dynamic_axes=open_axes, **names
        )
    return file.getvalue()


def t5_logits(model, tokens, mask, prefix):
    return {"logits": model(input_ids=tokens, attention_mask=mask, decoder_input_ids=prefix, use_cache=False).logits}


def export_t5(model):
    import torch

    tokens = torch.arange(2, 16).reshape(2, 7)
    inputs = {"tokens": tokens, "mask": (tokens != 15).long(), "prefix": tokens[:, :3].clone()}
    source = {0: "batch", 1: "source"}
    return export(model, t5_logits, inputs, {"tokens": source, "mask": source, "prefix": {0: "batch", 1: "target"}})


def detr_detections(model, pixels):
    found = model(pixel_values=pixels)
    return {"logits": found.logits, "boxes": found.pred_boxes}


def export_detr(model):
    import torch

    axes = {"pixels": {0: "batch", 2: "height", 3: "width"}}
    return export(model, detr_detections, {"pixels": torch.randn(2, 3, 64, 96)}, axes)


def export_vits(model):
    import torch

    model.noise_scale = model.noise_scale_duration = 0.0  # the noise is still drawn, but runs can be compared
    inputs = {"phonemes": torch.arange(1, 12)[None]}
    return export(model, lambda m, phonemes: {"sound": m(phonemes).waveform}, inputs, {"phonemes": {1: "length"}})


def tiny(name):
    return gzip.decompress((TINY / f"{name}.onnx.gz").read_bytes())


def tiny_exports():
    import torch
    import transformers as t

    def seeded(model):
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1 and not name.endswith("original0"):
                torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
        return model.eval()

    torch.manual_seed(0)
    t5 = t.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    yield "t5", export_t5(seeded(t.T5ForConditionalGeneration(t5)))

    backbone = t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    halves = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in layers.items()}
    detr = t.DetrConfig(backbone_config=backbone, d_model=16, num_queries=5, num_labels=3, **halves)
    yield "detr", export_detr(seeded(t.DetrForObjectDetection(detr)))

    vits = t.VitsConfig(
        **dict.fromkeys(["hidden_size", "ffn_dim", "flow_size", "upsample_initial_channel"], 8),
        **dict.fromkeys(["num_hidden_layers", "depth_separable_num_layers", "prior_encoder_num_flows"], 1),
        duration_predictor_num_flows=2,
        prior_encoder_num_wavenet_layers=1,
        upsample_rates=[4, 2],
        upsample_kernel_sizes=[8, 4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
    )
    yield "vits", export_vits(seeded(t.VitsModel(vits)))


if __name__ == "__main__":
    for name, exported in tiny_exports():
        onnx.checker.check_model(exported)
        (TINY / f"{name}.onnx.gz").write_bytes(gzip.compress(exported, mtime=0))
