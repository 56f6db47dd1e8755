"""Says what photographs show, with ResNet-50 from Hugging Face.

    ./dev exec python examples/classify_image.py photo.jpg

The first run exports the model to ONNX, which needs PyTorch and transformers. Later runs need neither.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path, hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps

import pumice

REPOSITORY = "microsoft/resnet-50"
# How the model's training images were prepared.
SHORT_SIDE, CROP = 256, 224
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def exported_model() -> Path:
    path = cached_assets_path("pumice", REPOSITORY) / "model.onnx"
    if not path.exists():
        import torch
        from transformers import ResNetForImageClassification

        program = torch.onnx.export(
            ResNetForImageClassification.from_pretrained(REPOSITORY).eval(),
            (torch.zeros(2, 3, CROP, CROP),),
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            opset_version=20,
            optimize=False,  # the exporter's optimiser has folded batch norms wrongly, and Pumice folds them itself
            verbose=False,
        )
        partial = path.with_suffix(".partial")
        program.save(partial, external_data=False)
        partial.rename(path)
    return path


def read_pixels(path: Path) -> NDArray[np.float64]:
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    square = ImageOps.fit(upright, (SHORT_SIDE, SHORT_SIDE), Image.Resampling.BICUBIC)
    centre = ImageOps.crop(square, (SHORT_SIDE - CROP) // 2)
    return ((np.asarray(centre) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def classify(paths: list[Path], top: int, device: str | None) -> None:
    labels = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())["id2label"]
    model = pumice.load(exported_model(), device, precision="f16")
    for path in paths:
        logits = model.run(read_pixels(path)[None])["logits"][0]
        odds = np.exp(logits - logits.max())
        print(path)
        for index in np.argsort(-odds)[:top]:
            print(f"  {odds[index] / odds.sum():6.1%}  {labels[str(index)]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--top", type=int, default=3, help="how many classes to show")
    parser.add_argument("--device", help="a URI from `pumice devices`")
    arguments = parser.parse_args()
    try:
        classify(arguments.images, arguments.top, arguments.device)
    except (OSError, pumice.Error) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
