"""Programs that know nothing of Pumice. `library_programs.py NAME FILE` stores one's results and prints its device."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np

random = np.random.default_rng(0)
IMAGES = random.standard_normal((16, 8, 8, 1), np.float32)
LABELS = random.integers(0, 3, 16)
POINTS = random.standard_normal((16, 3), np.float32)
TARGETS = POINTS @ np.float32([1, -2, 0.5]) + 0.1 * random.standard_normal(16, np.float32)


def flax():
    import optax
    from flax import nnx

    class Classifier(nnx.Module):
        def __init__(self, rngs):
            self.convolution = nnx.Conv(1, 8, (3, 3), use_bias=False, rngs=rngs)
            self.norm = nnx.BatchNorm(8, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, use_bias=False, decode=False, rngs=rngs)
            self.dropout = nnx.Dropout(0.2, rngs=rngs)
            self.head = nnx.Linear(8, 3, kernel_init=nnx.initializers.orthogonal(), rngs=rngs)

        def __call__(self, x):
            x = nnx.max_pool(nnx.gelu(self.norm(self.convolution(x))), (2, 2), (2, 2)).reshape(len(x), -1, 8)
            return self.head(self.dropout(x + self.attention(x)).mean(1))

    @nnx.jit
    def step(model, optimizer, x, y):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    model = Classifier(nnx.Rngs(0))
    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.01, 10)))
    optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
    losses = [step(model, optimizer, IMAGES, LABELS) for _ in range(5)]
    model.eval()
    return losses, model(IMAGES), nnx.state(model, nnx.BatchStat)


def equinox():
    import equinox as eqx
    import optax

    class Regressor(eqx.Module):
        cell: eqx.nn.GRUCell
        head: eqx.nn.MLP

        def __call__(self, sequence):
            state, _ = jax.lax.scan(lambda state, x: (self.cell(x, state), None), jnp.zeros(6), sequence)
            return self.head(eqx.error_if(state, jnp.isnan(state).any(), "the state is NaN"))

    @eqx.filter_jit(donate="all-except-first")
    def step(batch, model, state):
        x, y = batch
        value, gradients = eqx.filter_value_and_grad(lambda model: ((jax.vmap(model)(x) - y) ** 2).mean())(model)
        updates, state = rule.update(gradients, state)
        return value, eqx.apply_updates(model, updates), state

    first, second = jax.random.split(jax.random.key(0))
    model = Regressor(eqx.nn.GRUCell(4, 6, key=first), eqx.nn.MLP(6, "scalar", 8, 2, key=second))
    rule = optax.sgd(0.05, momentum=0.9)
    state, losses = rule.init(eqx.filter(model, eqx.is_array)), []
    for _ in range(5):
        value, model, state = step((IMAGES.reshape(16, 16, 4), TARGETS), model, state)
        losses.append(value)
    return losses, eqx.filter(model, eqx.is_array)


def numpyro():
    import numpyro
    from numpyro import distributions, infer

    def model(x, y):
        weights = numpyro.sample("weights", distributions.Normal(0, 2).expand([3]).to_event())
        noise = numpyro.sample("noise", distributions.Gamma(2, 2))
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", distributions.Normal(x @ weights, noise), obs=y)

    guide = infer.autoguide.AutoNormal(model)
    fit = infer.SVI(model, guide, numpyro.optim.Adam(0.05), infer.Trace_ELBO())
    fitted = fit.run(jax.random.key(0), 30, POINTS, TARGETS, progress_bar=False)
    # A chain amplifies rounding, so only a short one with small, fixed steps can be compared draw by draw.
    kernel = infer.NUTS(model, step_size=0.02, adapt_step_size=False, adapt_mass_matrix=False, max_tree_depth=4)
    chain = infer.MCMC(kernel, num_warmup=2, num_samples=6, progress_bar=False)
    chain.run(jax.random.key(1), POINTS, TARGETS)
    predicted = infer.Predictive(model, chain.get_samples())(jax.random.key(2), POINTS, None)
    return fitted.params, fitted.losses, chain.get_samples(), predicted


def diffrax():
    import diffrax

    def predators(_, y, rates):
        return jnp.stack([rates[0] * y[0] - y[0] * y[1], y[0] * y[1] - rates[1] * y[1]])

    def solve(rates, solver, **options):
        term = diffrax.ODETerm(predators)
        return diffrax.diffeqsolve(term, solver, 0, 2, 0.1, jnp.array([1.0, 0.5]), rates, **options).ys

    rates = jnp.array([1.1, 0.4])
    adaptive = {
        "saveat": diffrax.SaveAt(ts=jnp.linspace(0, 2, 7)),
        "stepsize_controller": diffrax.PIDController(rtol=1e-5, atol=1e-6),
    }
    gradient = jax.grad(lambda rates: solve(rates, diffrax.Dopri5(), **adaptive).sum())(rates)
    return solve(rates, diffrax.Tsit5()), solve(rates, diffrax.Kvaerno3(), **adaptive), gradient


def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(4, 3, use_bias=False),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Reshape((12, 12)),
            layers.LSTM(5),
            layers.Dropout(0.2),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(IMAGES, LABELS, batch_size=8, epochs=3, validation_data=(IMAGES, LABELS), verbose=0).history
    return history, model.predict(IMAGES, verbose=0), model.get_weights()


if __name__ == "__main__":
    np.savez(sys.argv[2], *jax.tree.leaves(globals()[sys.argv[1]]()))
    print(*{array.device.platform for array in [jnp.ones(1), *jax.live_arrays()]})
