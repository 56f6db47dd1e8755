"""Trains a small convolutional network on scikit-learn's handwritten digits, on any GPU.

python examples/train_on_device.py [--device URI] [--epochs N] [--half] [--save FILE]
"""

from __future__ import annotations

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pumice.torch

HELD_OUT = 297


def make_network() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a digit classifier on any GPU.")
    parser.add_argument("--device", help="a device URI; by default the best GPU, or else the CPU")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--half", action="store_true", help="multiply in f16, with loss scaling")
    parser.add_argument("--save", help="where to write the weights, which load without Pumice")
    options = parser.parse_args()

    pumice.torch.enable_device(options.device)
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None], torch.tensor(digits.target)
    batches = DataLoader(TensorDataset(images[:-HELD_OUT], labels[:-HELD_OUT]), batch_size=50, shuffle=True)

    network = make_network().to("pumice")
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=options.epochs * len(batches))
    scaler = torch.amp.GradScaler("pumice", init_scale=1024, enabled=options.half)
    for epoch in range(options.epochs):
        network.train()
        for image, label in batches:
            optimizer.zero_grad()
            with torch.autocast("pumice", enabled=options.half):
                loss = nn.functional.cross_entropy(network(image.to("pumice")), label.to("pumice"))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()

        network.eval()
        with torch.no_grad():
            guesses = network(images[-HELD_OUT:].to("pumice")).argmax(1).cpu()
        accuracy = (guesses == labels[-HELD_OUT:]).float().mean()
        print(f"epoch {epoch + 1}: loss {loss.item():.4f}, held-out accuracy {accuracy:.1%}")

    print(pumice.torch.metrics())
    if options.save:
        torch.save(network.state_dict(), options.save)


if __name__ == "__main__":
    main()
