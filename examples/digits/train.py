"""Trains the small digit classifier in this folder, and saves a sample for it.

    ./dev exec python examples/digits/train.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository): 1,797 images of 8 x 8 pixels, each from 0 to 16.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

FOLDER = Path(__file__).parent
HELD_OUT = 297
EPOCHS = 30


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(32 * 4 * 4, 10),
        )

    def logits(self, images: Tensor) -> Tensor:
        return self.layers(images[:, None] / 16)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(images)
        return logits.argmax(1), logits.softmax(1)


def train(images: Tensor, labels: Tensor) -> Classifier:
    model = Classifier()
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(50):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model.logits(images[batch]), labels[batch], label_smoothing=0.05).backward()
            optimiser.step()
    return model.eval()


def export(model: Classifier, example: Tensor) -> None:
    exported = torch.onnx.export(
        model,
        (example,),
        input_names=["images"],
        output_names=["digit", "probabilities"],
        dynamic_shapes=({0: "batch"},),
        opset_version=20,
        verbose=False,
    ).model_proto
    graph = exported.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # stack traces, with the paths of whoever ran this
    onnx.save(exported, FOLDER / "model.onnx")


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32), torch.tensor(digits.target)
    model = train(images[:-HELD_OUT], labels[:-HELD_OUT])
    images, labels = images[-HELD_OUT:], labels[-HELD_OUT:]
    print(f"Right on {(model(images)[0] == labels).sum()} of {HELD_OUT} held-out images")
    export(model, images)
    np.save(FOLDER / "seven.npy", images[labels == 7][:1].numpy())


if __name__ == "__main__":
    main()
