"""A language model of Flax's own layers, with their default initialisers and biases."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

_HEADS = 4


class Decoder(nn.Module):
    vocabulary: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        context, mask = tokens.shape[1], nn.make_causal_mask(tokens)
        x = nn.Embed(self.vocabulary, self.width, name="wte")(tokens)
        x += nn.Embed(context, self.width, name="wpe")(jnp.arange(context))
        for i in range(self.layers):
            x += nn.MultiHeadAttention(_HEADS, name=f"attention_{i}")(nn.LayerNorm()(x), mask=mask)
            hidden = nn.gelu(nn.Dense(4 * self.width, name=f"up_{i}")(nn.LayerNorm()(x)))
            x += nn.Dense(self.width, name=f"down_{i}")(hidden)
        return nn.Dense(self.vocabulary, name="head")(nn.LayerNorm()(x))
