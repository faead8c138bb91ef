"""A residual convolutional classifier, with Flax's default initialisers and biases."""

import flax.linen as nn
from jax import Array


class ConvNet(nn.Module):
    width: int
    layers: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.Conv(self.width, (4, 4), strides=4)(images)
        for _ in range(self.layers):
            hidden = nn.relu(nn.Conv(self.width, (3, 3))(nn.LayerNorm()(x)))
            x += nn.Conv(self.width, (3, 3))(hidden)
        return nn.Dense(10)(nn.relu(nn.LayerNorm()(x)).mean((1, 2)))
