"""A language model with four common habits that muP forbids, and the same model edited by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

VOCABULARY = 256


class Block(nn.Module):
    heads: int
    # None for the usual model.
    edited_layers: int | None

    @nn.compact
    def __call__(self, x: Array, _: None) -> tuple[Array, None]:
        width, layers = x.shape[-1], self.edited_layers
        size, branch = width // self.heads, 2 / layers if layers else 1
        fused = nn.DenseGeneral((self.heads, 3 * size), use_bias=False, name="qkv")
        query, key, value = jnp.split(fused(nn.RMSNorm()(x)), 3, axis=-1)
        scale = 32**0.5 / size if layers else None
        mixed = jax.nn.dot_product_attention(query, key, value, scale=scale, is_causal=True)
        x += branch * nn.DenseGeneral(width, (-2, -1), name="out")(mixed)
        hidden = nn.gelu(nn.Dense(4 * width, name="up")(nn.RMSNorm()(x)))
        return x + branch * nn.Dense(width, name="down")(hidden), None


class Transformer(nn.Module):
    """Unless `edited`: embedding × √width, attention / √size, tied logits, unscaled branches."""

    width: int
    layers: int
    heads: int
    edited: bool = False

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        embed = nn.Embed(VOCABULARY, self.width, name="embed")
        x = embed(tokens) * (1 if self.edited else self.width**0.5)
        x += nn.Embed(tokens.shape[1], self.width, name="positions")(jnp.arange(tokens.shape[1]))
        blocks = nn.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers
        )
        x, _ = blocks(self.heads, self.layers if self.edited else None, name="blocks")(x, None)
        return embed.attend(nn.RMSNorm(name="norm")(x)) * (8 / self.width if self.edited else 1)


def cross_entropy(logits: Array, tokens: Array) -> Array:
    """`logits` are those of all but the last token."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
