"""The example of text to image, with a tiny random pipeline, against PyTorch."""

import string
import sys

import numpy as np
import pytest
import torch
from PIL import Image

pytestmark = [pytest.mark.devices("cpu", "vulkan"), pytest.mark.slow]

PROMPT, STEPS = "a stone that floats", 3


def tiny_pipeline(has_checker):
    import diffusers
    import transformers
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    torch.manual_seed(0)
    words = ["<|startoftext|>", "<|endoftext|>", *(c + end for c in string.ascii_lowercase for end in ("", "</w>"))]
    layers = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    text = transformers.CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **layers)
    vision = transformers.CLIPConfig(vision_config=layers | {"image_size": 16, "patch_size": 8}, projection_dim=8)
    blocks = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **blocks
        ),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer({word: i for i, word in enumerate(words)}, [], model_max_length=24),
        unet=diffusers.UNet2DConditionModel(
            sample_size=64,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=16,
            attention_head_dim=2,
            **blocks,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=StableDiffusionSafetyChecker(vision) if has_checker else None,
        feature_extractor=transformers.CLIPImageProcessor(size=16, crop_size=16) if has_checker else None,
        requires_safety_checker=False,
    )


@pytest.mark.parametrize("is_usual", [False, True], ids=["f32", "f16, checked"])
def test_the_picture_is_pytorchs(is_usual, device, tmp_path, monkeypatch):
    from examples import text_to_image

    pipeline = tiny_pipeline(has_checker=is_usual)
    pipeline.save_pretrained(tmp_path / "model")
    expected, other = (
        np.asarray(pipeline(text, num_inference_steps=STEPS, generator=torch.manual_seed(0)).images[0], int)
        for text in (PROMPT, "")
    )

    # In f16, diffusers would draw other noise.
    randn = torch.randn
    monkeypatch.setattr(torch, "randn", lambda *args, dtype=None, **kwargs: randn(*args, **kwargs).to(dtype))
    exported = []
    export = text_to_image.pumice.torch.export
    monkeypatch.setattr(
        "pumice.torch.export", lambda net, *args, **kw: exported.append(net) or export(net, *args, **kw)
    )
    line = f"--model {tmp_path}/model --output {tmp_path}/a.png --steps {STEPS} --device {device}"
    monkeypatch.setattr(sys, "argv", ["example", PROMPT, *line.split(), *([] if is_usual else ["--f32"])])
    text_to_image.main()

    assert len(exported) == (4 if is_usual else 3)
    levels = 4 if is_usual else 1
    assert (
        np.abs(np.asarray(Image.open(tmp_path / "a.png")) - expected).max() <= levels < np.abs(other - expected).max()
    )
    with pytest.raises(SystemExit, match="exists already"):
        text_to_image.main()
