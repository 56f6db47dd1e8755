"""Trains a small keyword spotter, written in TensorFlow, and listens to a stream with it, all on a Pumice device.

The "words" are a rising and a falling whistle in noise, so nothing has to be downloaded.

    python examples/spot_keywords.py [--device URI]
"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

import pumice.tf

WORDS = ("nothing", "up", "down")
CLIP, CHUNK, BATCH = 2048, 512, 24


class Spotter(tf.Module):
    def __init__(self, random: np.random.Generator) -> None:
        shapes = ((3, 65, 16), (16, len(WORDS)))
        self.layers = [tf.Variable(0.1 * random.standard_normal(shape, np.float32)) for shape in shapes]
        self.heard = tf.Variable(tf.zeros([CLIP]))

    def scores(self, clips: Any) -> Any:
        spectrum = tf.math.log1p(tf.abs(tf.signal.stft(clips, 128, 128)))
        features = tf.nn.relu(tf.nn.conv1d(spectrum - 1, self.layers[0], 1, "VALID", dilations=2))
        return tf.reduce_mean(features, 1) @ self.layers[1]

    def train(self, clips: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, self.scores(clips)))
        for layer, gradient in zip(self.layers, tape.gradient(loss, self.layers), strict=True):
            layer.assign_sub(0.3 * gradient)
        return loss

    def listen(self, chunk: Any) -> Any:
        self.heard.assign(tf.concat([self.heard[CHUNK:], chunk], 0))
        return tf.argmax(self.scores(self.heard[None])[0])


def say(word: int, random: np.random.Generator) -> NDArray[np.float32]:
    pitch = np.linspace(0.05, 0.45, CLIP)[:: -1 if WORDS[word] == "down" else 1] * random.uniform(0.9, 1.1)
    whistle = np.sin(2 * np.pi * pitch.cumsum()) * (WORDS[word] != "nothing")
    return (whistle + 0.2 * random.standard_normal(CLIP)).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", metavar="URI")
    random = np.random.default_rng(0)
    signatures = {
        "train": [tf.TensorSpec([BATCH, CLIP]), tf.TensorSpec([BATCH], tf.int32)],
        "listen": [tf.TensorSpec([CHUNK])],
    }
    model = pumice.tf.compile(Spotter(random), signatures, parser.parse_args().device)

    for step in range(201):
        labels = random.integers(len(WORDS), size=BATCH)
        loss = model.train([say(word, random) for word in labels], labels)
        if step % 50 == 0:
            print(f"step {step}: loss {loss.numpy():.3f}")

    # The two methods share the variables, which have never left the device.
    for word in (1, 0, 2, 2, 1):
        guesses = [model.listen(chunk) for chunk in say(word, random).reshape(-1, CHUNK)]
        print(f"said {WORDS[word]}, heard {WORDS[guesses[-1].numpy()]}")


if __name__ == "__main__":
    main()
