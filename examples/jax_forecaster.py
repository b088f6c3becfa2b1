"""A JAX task: from some log-mel frames, a small network forecasts the next one.

hvdac features extract speech/ --sample-rate 16000 --mel 40 --valid-fraction 0.1 --out mels
horovodrun -np 2 hvdac train examples/jax.yaml --train mels --valid mels-valid --out forecast
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import hvdac

Layers = dict[str, jax.Array]


def squared_errors(layers: Layers, windows: jax.Array) -> jax.Array:
    """Summed over windows [examples, frames, bands], whose last frame is the one to forecast."""
    past = windows[:, :-1].reshape(len(windows), -1)
    change = jax.nn.gelu(past @ layers["hidden"] + layers["bias"]) @ layers["output"]
    return jnp.square(windows[:, -2] + change - windows[:, -1]).mean(1).sum()


loss_and_gradient = jax.jit(jax.value_and_grad(squared_errors))


class Forecaster:
    @dataclass(frozen=True)
    class Config:
        frames: int = 4  # that a forecast sees
        width: int = 64
        learning_rate: float = 0.1
        momentum: float = 0.9

    score = "error"

    def __init__(self, config: Config, context: hvdac.Context) -> None:
        self.config, self.context = config, context
        store, *others = context.train
        if others or not (mel := store.header["mel"]):
            raise hvdac.UserError("Give --train one store, extracted with --mel N.")
        self.mean, self.deviation = np.array(mel["mean"]), np.array(mel["std"]).clip(0.01)
        self.steps_per_epoch = -(-len(store) // context.batch_size)
        inputs = config.frames * mel["bands"]
        noise = jax.random.normal(jax.random.key(context.seed), (inputs, config.width))
        layers = {
            "hidden": noise / inputs**0.5,
            "bias": jnp.zeros(config.width),
            "output": jnp.zeros((config.width, mel["bands"])),
        }
        # As one vector, the gradient takes one allreduce.
        self.weights, self.as_layers = ravel_pytree(layers)
        self.velocity = jnp.zeros_like(self.weights)

    def windows(self, store: hvdac.Store, number: int) -> np.ndarray:
        """One ending at each frame of a recording."""
        frames = ((store.mel(number) - self.mean) / self.deviation).astype(np.float32)
        padded = np.pad(frames, ((self.config.frames, 0), (0, 0)), "edge")
        return np.lib.stride_tricks.sliding_window_view(padded, self.config.frames + 1, 0).mT

    def batch(self, step: int) -> np.ndarray:
        store, examples = self.context.train[0], []
        for position in self.context.positions(step):
            # Keyed by the position, so an example is the same whichever rank gets it.
            random = np.random.default_rng([self.context.seed, position])
            windows = self.windows(store, int(random.integers(len(store))))
            examples.append(windows[random.integers(len(windows))])
        return np.stack(examples)

    def train_batch(self, step: int, batch: np.ndarray) -> dict[str, hvdac.Mean]:
        loss, gradients = loss_and_gradient(self.as_layers(self.weights), batch)
        gradient = np.array(ravel_pytree(gradients)[0]) / self.context.batch_size
        wait = self.context.cluster.allreduce("gradient", gradient)
        wait()
        self.velocity = self.config.momentum * self.velocity + gradient
        self.weights = self.weights - self.config.learning_rate * self.velocity
        return {"loss": hvdac.Mean(loss, len(batch))}

    def evaluate(self) -> dict[str, hvdac.Mean]:
        cluster, store = self.context.cluster, self.context.valid
        if store is None:
            return {}
        total, count, layers = 0.0, 0, self.as_layers(self.weights)
        for number in range(cluster.rank, len(store), cluster.size):
            # A fixed number of them, since JAX compiles anew for every shape.
            windows = self.windows(store, number)
            chosen = windows[np.linspace(0, len(windows) - 1, 64, dtype=int)]
            total, count = total + float(squared_errors(layers, chosen)), count + len(chosen)
        return {"error": hvdac.Mean(total, count)}

    def state(self) -> dict[str, np.ndarray]:
        return {"weights": np.asarray(self.weights), "velocity": np.asarray(self.velocity)}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.weights, self.velocity = jnp.array(state["weights"]), jnp.array(state["velocity"])
