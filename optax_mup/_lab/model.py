"""A decoder-only transformer that does the model's share of muP."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from optax_mup._lab.config import Config
from optax_mup._lab.placement import by_sequence

_ROTARY_BASE = 10_000.0
# muP scales attention logits by Θ(1 / head size). The constant makes that the usual
# 1 / sqrt(head size) at the default head size.
_BASE_HEAD_SIZE = 32


def _rotate(x: Float[Array, "batch time heads size"]) -> Array:
    """Rotary position encoding."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), _ROTARY_BASE ** -(jnp.arange(half) / half))[:, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        heads = (config.width // config.head_size, config.head_size)
        self.query = nnx.LinearGeneral(config.width, heads, use_bias=False, rngs=rngs)
        self.key = nnx.LinearGeneral(config.width, heads, use_bias=False, rngs=rngs)
        self.value = nnx.LinearGeneral(config.width, heads, use_bias=False, rngs=rngs)
        self.out = nnx.LinearGeneral(heads, config.width, axis=(-2, -1), use_bias=False, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        query, key = _rotate(self.query(x)), _rotate(self.key(x))
        scale = _BASE_HEAD_SIZE**0.5 / query.shape[-1]
        mixed = jax.nn.dot_product_attention(query, key, self.value(x), scale=scale, is_causal=True)
        return self.out(mixed)


class Mlp(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(config.width, 4 * config.width, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * config.width, config.width, use_bias=False, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.down(jax.nn.gelu(self.up(x)))


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.attention = Attention(config, rngs)
        self.mlp_norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.mlp = Mlp(config, rngs)
        self.branch = 1 / config.layers

    def __call__(self, x: Array) -> Array:
        x = x + self.branch * self.attention(self.attention_norm(x))
        return x + self.branch * self.mlp(self.mlp_norm(x))


class Transformer(nnx.Module):
    def __init__(self, config: Config, vocabulary: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocabulary, config.width, rngs=rngs)
        self.blocks = nnx.data([Block(config, rngs) for _ in range(config.layers)])
        self.final_norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.head = nnx.Linear(config.width, vocabulary, use_bias=False, rngs=rngs)

    def __call__(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time vocabulary"]:
        x = by_sequence(self.embed(tokens))
        for block in self.blocks:
            x = by_sequence(block(x))
        return self.head(self.final_norm(x))
