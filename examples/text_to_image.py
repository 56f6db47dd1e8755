"""Draws a picture from a description, with a Stable Diffusion pipeline of diffusers whose networks run on Pumice.

    ./dev exec python examples/text_to_image.py "A stone that floats on a lake" --output stone.png

diffusers keeps the tokenizer and the scheduler. Each network is exported when the pipeline first calls it.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import StableDiffusionPipeline
from torch.utils import _pytree as pytree

import pumice
import pumice.torch

REPOSITORY = "stable-diffusion-v1-5/stable-diffusion-v1-5"


def move_to_pumice(network: torch.nn.Module, device: str | None, **fixed: Any) -> None:
    """Replaces the network's forward pass. It is then called with `fixed` too, and always with the same sizes."""

    def export_and_run(*args: Any, **kwargs: Any) -> Any:
        del network.forward  # which uncovers its own, for the export to trace
        model = pumice.torch.export(network, args, kwargs | fixed, device=device)

        def run(*args: Any, **kwargs: Any) -> Any:
            results = model(*args, **kwargs | fixed)
            return pytree.tree_map_only(pumice.Array, lambda array: torch.from_numpy(np.array(array)), results)

        network.forward = run
        return run(*args, **kwargs)

    network.forward = export_and_run


def load_pipeline(model: str, device: str | None, dtype: torch.dtype) -> StableDiffusionPipeline:
    pipeline = StableDiffusionPipeline.from_pretrained(model, dtype=dtype)
    move_to_pumice(pipeline.text_encoder, device, return_dict=False)
    move_to_pumice(pipeline.unet, device)
    move_to_pumice(pipeline.vae.decoder, device)
    if pipeline.safety_checker:
        move_to_pumice(pipeline.safety_checker.vision_model, device, return_dict=False)
    return pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--output", type=Path, default=Path("picture.png"), help="a new file (default: %(default)s)")
    parser.add_argument("--model", default=REPOSITORY, help="Stable Diffusion 1 or 2: a folder, or a name on the Hub")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="a URI from `pumice devices`")
    parser.add_argument("--f32", action="store_true", help="in place of f16")
    arguments = parser.parse_args()
    if arguments.output.exists():
        sys.exit(f"{arguments.output} exists already; name another with --output")
    try:
        pipeline = load_pipeline(arguments.model, arguments.device, torch.float32 if arguments.f32 else torch.float16)
        noise = torch.Generator().manual_seed(arguments.seed)
        [picture] = pipeline(arguments.prompt, num_inference_steps=arguments.steps, generator=noise).images
        picture.save(arguments.output)
    except (OSError, ValueError, pumice.Error) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
