"""Stateful TensorFlow modules."""

import numpy as np
import tensorflow as tf

_random = np.random.default_rng(0)


def floats(*shape):
    return _random.standard_normal(shape, np.float32)


def with_random_weights(network):
    """Scaled so that every layer affects the output, which the default initialisation does not ensure."""
    for weight in network.weights:
        noise = floats(*weight.shape)
        inputs = np.prod(weight.shape[:2] if "depthwise" in weight.path else weight.shape[:-1])
        centre = 1 if weight.name in ("gamma", "moving_variance") else 0
        weight.assign(noise / np.sqrt(inputs) if len(weight.shape) > 1 else centre + 0.1 * noise)
    return network


class SlidingWindow(tf.Module):
    def __init__(self):
        self.frames = tf.Variable(tf.zeros([8, 3]))

    @tf.function(input_signature=[tf.TensorSpec([3])])
    def push(self, frame):
        self.frames.assign(tf.concat([self.frames[1:], frame[None]], 0))
        return self.frames.read_value()


class Counter(tf.Module):
    def __init__(self):
        self.count = tf.Variable(10)
        self.unit = tf.Variable(2)

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def add(self, amount=1):
        self.count.assign_add(amount * self.unit)

    @tf.function(input_signature=[])
    def read(self):
        return self.count + 0


class RingBuffer(tf.Module):
    def __init__(self):
        self.parts = {"slots": tf.Variable(tf.zeros([5, 2])), "next": tf.Variable(0, dtype=tf.int64)}

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def push(self, item):
        slots, position = self.parts["slots"], self.parts["next"]
        slots.scatter_nd_update([[position]], item[None])
        position.assign((position + 1) % 5)
        return tf.gather(slots, (tf.range(5, dtype=tf.int64) + position) % 5)


class Trainer(tf.Module):
    def __init__(self):
        self.layers = [tf.Variable(floats(4, 8) / 2), tf.Variable(floats(8, 3) / 2)]
        self.velocities = [tf.Variable(tf.zeros_like(layer)) for layer in self.layers]

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def predict(self, x):
        return tf.nn.relu(x @ self.layers[0]) @ self.layers[1]

    @tf.function(input_signature=[{"x": tf.TensorSpec([6, 4]), "labels": tf.TensorSpec([6], tf.int32)}])
    def train(self, batch):
        with tf.GradientTape() as tape:
            logits = self.predict(batch["x"])
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch["labels"], logits))
        for layer, velocity, gradient in zip(
            self.layers, self.velocities, tape.gradient(loss, self.layers), strict=True
        ):
            layer.assign_sub(0.02 * velocity.assign(0.9 * velocity + gradient))
        return {"loss": loss, "guesses": (tf.argmax(logits, 1), [logits, None])}


class KeywordSpotter(tf.Module):
    """Takes 20 ms of audio at 16 kHz, and keeps what each layer needs of the past."""

    def __init__(self):
        self.audio = tf.Variable(tf.zeros([240]))
        self.features = tf.Variable(tf.zeros([1, 2, 12]))
        self.hidden = tf.Variable(tf.zeros([1, 6, 8]))
        self.filters = [
            tf.Variable(floats(3, 12, 8) / 6),
            tf.Variable(floats(5, 1, 8, 1) / 2),
            tf.Variable(floats(8, 4)),
        ]
        self.mel = tf.signal.linear_to_mel_weight_matrix(12, 257, 16000)

    @staticmethod
    def after(past, new, axis):
        whole = tf.concat([past, new], axis)
        past.assign(tf.split(whole, [new.shape[axis], -1], axis)[1])
        return whole

    @tf.function(input_signature=[tf.TensorSpec([320])])
    def __call__(self, samples):
        spectrum = tf.abs(tf.signal.stft(self.after(self.audio, samples, 0), 400, 160, 512))
        x = tf.math.log(spectrum @ self.mel + 1e-3)[None]
        x = tf.nn.relu(tf.nn.conv1d(self.after(self.features, x, 1), self.filters[0], 1, "VALID"))
        x = tf.nn.depthwise_conv2d(self.after(self.hidden, x, 1)[:, :, None], self.filters[1], [1] * 4, "VALID")
        return tf.nn.softmax(tf.reduce_mean(x, [0, 1, 2])[None] @ self.filters[2] / 4)
