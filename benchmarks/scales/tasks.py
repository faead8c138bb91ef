"""Small tasks that are no language models, each written as its author would, with no rescaling.

All data are drawn afresh for each step, so a held-out loss is that of one more large batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

WIDTH = 64


class Task(NamedTuple):
    init: Callable[[Array], Any]
    # Called as loss(params, *data(key, size)).
    loss: Callable[..., Array]
    data: Callable[[Array, int], tuple[Array, ...]]
    # The middle one of AdamW's rates.
    rate: float
    steps: int = 500
    batch: int = 128
    # What is reported, if it is not the loss.
    score: Callable[..., Array] | None = None


def fixed(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def teacher(x: Array) -> Array:
    """A smooth function of 8 inputs, with values of about unit size."""
    return jnp.sin(x @ fixed(0, 8, 16) / 2.5) @ fixed(1, 16, 1) / 2.7


def mlp(outputs: int, activation: Callable[[Array], Array] = nn.relu) -> Any:
    hidden = [layer for _ in range(2) for layer in (nn.Dense(WIDTH), activation)]
    return nn.Sequential([*hidden, nn.Dense(outputs)])


def _regression(model: Any, data: Any, rate: float, **settings: Any) -> Task:
    def loss(params: Any, x: Array, y: Array) -> Array:
        return jnp.mean((model.apply(params, x) - y) ** 2)

    return Task(lambda key: model.init(key, data(key, 1)[0]), loss, data, rate, **settings)


def _picture(key: Array, size: int) -> tuple[Array, Array]:
    x = jax.random.uniform(key, (size, 2), minval=-1)
    return x, jnp.sin(20 * x[:, :1]) * jnp.cos(14 * x[:, 1:])


def _uniform(limit: float) -> Any:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -limit, limit)


class _Siren(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        later = _uniform((6 / WIDTH) ** 0.5 / 30)
        x = jnp.sin(30 * nn.Dense(WIDTH, kernel_init=_uniform(0.5), bias_init=_uniform(0.7))(x))
        x = jnp.sin(30 * nn.Dense(WIDTH, kernel_init=later)(x))
        return nn.Dense(1, kernel_init=later)(x)


def siren() -> Task:
    return _regression(_Siren(), _picture, 1e-3, batch=256)


class _FourierFeatures(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        angles = 2 * jnp.pi * x @ self.param("frequencies", nn.initializers.normal(3), (2, WIDTH))
        return mlp(1)(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1))


def fourier_features() -> Task:
    return _regression(_FourierFeatures(), _picture, 1e-2, batch=256)


def _scaled(inputs: Any, mean: float, spread: float) -> Any:
    def data(key: Array, size: int) -> tuple[Array, Array]:
        x = jax.random.normal(key, (size, 8))
        return x * inputs, mean + spread * teacher(x)

    return data


def large_targets() -> Task:
    return _regression(mlp(1), _scaled(1, 300, 100), 1e-1)


def small_targets() -> Task:
    return _regression(mlp(1), _scaled(1, 0, 1e-3), 3e-3)


def large_inputs() -> Task:
    return _regression(mlp(1), _scaled(1000, 0, 1), 1e-2)


def small_inputs() -> Task:
    return _regression(mlp(1, nn.gelu), _scaled(1e-3, 0, 1), 1e-1)


def _attend(x: Array) -> Array:
    return nn.MultiHeadAttention(2)(x)


def _feed_forward(x: Array) -> Array:
    return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(2 * x.shape[-1])(x)))


class _DiffusionTransformer(nn.Module):
    """With adaLN-Zero: the noise level sets each block's shifts, scales and gates, from zero."""

    @nn.compact
    def __call__(self, x: Array, time: Array) -> Array:
        def modulation(parts: int) -> list[Array]:
            made = nn.Dense(parts * 32, kernel_init=nn.initializers.zeros)(nn.silu(condition))
            return jnp.split(made[:, None], parts, -1)

        def norm(x: Array, shift: Array, scale: Array) -> Array:
            return nn.LayerNorm(use_bias=False, use_scale=False)(x) * (1 + scale) + shift

        angles = 1000 * time[:, None] * 1e-4 ** jnp.linspace(0, 1, 16)
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
        condition = nn.Dense(32)(nn.silu(nn.Dense(32)(waves)))
        x = nn.Dense(32)(x) + self.param("positions", nn.initializers.normal(0.02), (8, 32))
        for branch in (_attend, _feed_forward) * 2:
            shift, scale, gate = modulation(3)
            x += gate * branch(norm(x, shift, scale))
        return nn.Dense(4, kernel_init=nn.initializers.zeros)(norm(x, *modulation(2)))


def diffusion() -> Task:
    """Predicts the noise on sine waves of random frequency and phase, cut into 8 patches."""
    model: Any = _DiffusionTransformer()

    def data(key: Array, size: int) -> tuple[Array, ...]:
        first, second = jax.random.split(key)
        frequency, phase, time = jax.random.uniform(first, (3, size, 1, 1))
        clean = 1.4 * jnp.sin(frequency * jnp.arange(32).reshape(8, 4) + 2 * jnp.pi * phase)
        noise, angle = jax.random.normal(second, clean.shape), time * jnp.pi / 2
        return jnp.cos(angle) * clean + jnp.sin(angle) * noise, time.ravel(), noise

    def loss(params: Any, noisy: Array, time: Array, noise: Array) -> Array:
        return jnp.mean((model.apply(params, noisy, time) - noise) ** 2)

    return Task(lambda key: model.init(key, *data(key, 1)[:2]), loss, data, 1e-2, batch=64)


def value_function() -> Task:
    """Temporal differences on a damped oscillator. Values are far above the first targets."""
    model, discount = mlp(1), 0.95
    motion = 0.98 * np.array([[np.cos(0.3), np.sin(0.3)], [-np.sin(0.3), np.cos(0.3)]], np.float32)

    def reward(state: Array) -> Array:
        return 2 * jnp.cos(state[:, :1]) + 1

    def data(key: Array, size: int) -> tuple[Array, ...]:
        state = jax.random.normal(key, (size, 2))
        return state, reward(state), state @ motion

    def loss(params: Any, state: Array, reward: Array, after: Array) -> Array:
        target = jax.lax.stop_gradient(reward + discount * model.apply(params, after))
        return jnp.mean((model.apply(params, state) - target) ** 2)

    def error(params: Any, state: Array, *_: Array) -> Array:
        rewards = jax.lax.scan(lambda x, _: (x @ motion, reward(x)), state, length=300)[1]
        true = jnp.tensordot(discount ** jnp.arange(300), rewards, 1)
        return jnp.mean((model.apply(params, state) - true) ** 2)

    return Task(lambda key: model.init(key, jnp.ones((1, 2))), loss, data, 1e-2, 1000, score=error)


class _Towers(nn.Module):
    @nn.compact
    def __call__(self, left: Array, right: Array) -> Array:
        a, b = (mlp(32, nn.gelu)(x) for x in (left, right))
        a, b = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (a, b))
        sharpness = self.param("logit_scale", nn.initializers.constant(np.log(1 / 0.07)), ())
        return jnp.exp(sharpness) * a @ b.T


def contrastive() -> Task:
    """CLIP's loss, on two noisy and nonlinear views of one hidden vector."""
    model = _Towers()

    def data(key: Array, size: int) -> tuple[Array, ...]:
        hidden, *noise = jax.random.normal(key, (3, size, 8))
        return tuple(jnp.sin((hidden + 0.3 * noise[i]) @ fixed(i, 8, 24) / 2) for i in (0, 1))

    def loss(params: Any, left: Array, right: Array) -> Array:
        logits: Any = model.apply(params, left, right)
        both = jnp.stack([logits, logits.T])
        return optax.softmax_cross_entropy(both, jnp.eye(len(left))).mean()

    return Task(lambda key: model.init(key, *data(key, 1)), loss, data, 1e-2)


class _VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.Conv(32, (6, 6), (6, 6))(images).reshape(len(images), -1, 32)
        token = self.param("class_token", nn.initializers.zeros, (1, 1, 32))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for branch in (_attend, _feed_forward) * 2:
            x += branch(nn.LayerNorm()(x))
        return nn.Dense(10, kernel_init=nn.initializers.zeros)(nn.LayerNorm()(x[:, 0]))


def vision_transformer() -> Task:
    """Tells which of ten directions the stripes of a faint, coloured spot run in."""
    model = _VisionTransformer()

    def data(key: Array, size: int) -> tuple[Array, ...]:
        keys, (row, column) = jax.random.split(key, 4), jnp.mgrid[:18, :18]
        labels = jax.random.randint(keys[0], (size,), 0, 10)
        y, x, phase = 3 + 12 * jax.random.uniform(keys[1], (3, size, 1, 1))
        angle = labels[:, None, None] * jnp.pi / 10
        stripes = jnp.sin(1.2 * (row * jnp.cos(angle) + column * jnp.sin(angle)) + phase)
        spot = stripes * jnp.exp(-((row - y) ** 2 + (column - x) ** 2) / 32)
        images = spot[..., None] * jax.random.uniform(keys[2], (size, 1, 1, 3), minval=0.1) / 2
        return 0.5 + images + jax.random.uniform(keys[3], images.shape, minval=-1) / 3, labels

    def loss(params: Any, images: Array, labels: Array) -> Array:
        logits: Any = model.apply(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return Task(lambda key: model.init(key, data(key, 1)[0]), loss, data, 3e-3, batch=64)


def house_prices() -> Task:
    """Columns in units of their own, such as square feet and years, and the error in dollars."""
    model = mlp(1)
    means = np.array([1800, 3, 2, 40, 8000, 0.5, 12, 6e4], np.float32)
    spreads = np.array([600, 1, 0.7, 20, 3000, 0.3, 6, 2e4], np.float32)

    def data(key: Array, size: int) -> tuple[Array, ...]:
        x = jax.random.normal(key, (size, 8))
        return x * spreads + means, 3e5 * jnp.exp(0.3 * teacher(x))

    def loss(params: Any, x: Array, y: Array) -> Array:
        return jnp.mean(jnp.abs(model.apply(params, x) - y))

    return Task(lambda key: model.init(key, data(key, 1)[0]), loss, data, 1e-2)


class _Forecaster(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        states: Any = nn.RNN(nn.GRUCell(32))(x[..., None])
        return nn.Dense(4)(states[:, -1])


def forecast() -> Task:
    """A recurrent network continues two waves, of some tens around a level of 50."""

    def data(key: Array, size: int) -> tuple[Array, ...]:
        height, speed, phase = jax.random.uniform(key, (3, size, 2, 1))
        series = 50 + jnp.sum(30 * height * jnp.sin(speed * jnp.arange(20) + 7 * phase), 1)
        return series[:, :16], series[:, 16:]

    return _regression(_Forecaster(), data, 1e-1, batch=64)


TASKS = [
    *(siren, fourier_features, large_targets, small_targets, large_inputs, small_inputs),
    *(diffusion, value_function, contrastive, vision_transformer),
    # These two had no part in the design.
    *(house_prices, forecast),
]
