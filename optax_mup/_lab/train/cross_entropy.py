"""The loss of a large vocabulary, for a few tokens at a time.

All of a batch's logits can take more memory than the rest of a step: 26 GB in float32, for 64
sequences of 2,048 tokens from a vocabulary of 50,304.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from optax_mup._lab.train.placement import BY_SEQUENCE, on_each_device, own_sequences

# The most logits that a device holds at once, which is 1 GiB in float32.
MAX_LOGITS = 2**28


def fits_at_once(targets: Array, vocabulary: int) -> bool:
    return own_sequences(targets) * targets.shape[1] * vocabulary <= MAX_LOGITS


def _of_chunk(features: Array, kernel: Array, targets: Array) -> Array:
    logits = (features @ kernel).astype(jnp.float32)
    # Picked by a mask, whose gradient the compiler fuses. Indexing would scatter into a copy.
    right = jnp.sum(logits, axis=-1, where=jnp.arange(logits.shape[-1]) == targets[:, None])
    losses = jax.nn.logsumexp(logits, axis=-1) - right
    return jnp.sum(losses, where=targets >= 0)


@jax.custom_vjp
def _summed(features: Array, kernel: Array, targets: Array) -> Array:
    """The loss summed over chunks, which are the first axis of `features` and `targets`."""
    return lax.map(lambda chunk: _of_chunk(chunk[0], kernel, chunk[1]), (features, targets)).sum()


def _forward(features: Array, kernel: Array, targets: Array) -> tuple[Array, Any]:
    # The loss is the last thing computed, so its gradient is known but for a factor. Taking it
    # now, while a chunk's logits are at hand, saves computing them again in the backward pass.
    def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, Any]:
        loss, (own, shared) = jax.value_and_grad(_of_chunk, (0, 1))(chunk[0], kernel, chunk[1])
        return total + shared, (loss, own)

    zero = jnp.zeros(kernel.shape, jnp.float32)
    of_kernel, (losses, of_features) = lax.scan(add, zero, (features, targets))
    return losses.sum(), (of_features, of_kernel.astype(kernel.dtype))


def _backward(gradients: tuple[Array, Array], factor: Array) -> tuple[Any, ...]:
    return *((factor * x).astype(x.dtype) for x in gradients), None


_summed.defvjp(_forward, _backward)


def _on_one_device(features: Array, kernel: Array, targets: Array) -> Array:
    count = targets.size
    # A power of two, which most often divides the tokens and suits the matrix units.
    size = 2 ** (max(MAX_LOGITS // kernel.shape[1], 1).bit_length() - 1)
    padding = (0, -count % size)
    features = jnp.pad(features.reshape(count, -1), (padding, (0, 0)))
    targets = jnp.pad(targets.ravel(), padding, constant_values=-1)
    return _summed(features.reshape(-1, size, len(kernel)), kernel, targets.reshape(-1, size))[None]


def in_chunks(features: Array, kernel: Array, targets: Array) -> Array:
    """The mean cross entropy of the logits `features @ kernel`."""
    # Each device loops by itself, so the kernel and its gradient travel once and not once a chunk.
    specs = (BY_SEQUENCE, PartitionSpec(), BY_SEQUENCE)
    return on_each_device(_on_one_device, specs, features, kernel, targets).sum() / targets.size
