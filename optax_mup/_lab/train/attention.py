"""Causal attention, by the best of JAX's implementations that the device has."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from optax_mup._lab.config import Config
from optax_mup._lab.train.placement import BATCH_AXES, on_each_device

Implementation = Literal["xla", "xla_float32", "cudnn"]
_BY_HEAD = PartitionSpec(BATCH_AXES, None, "tensor")


def can_fuse(config: Config) -> bool:
    """Whether cuDNN takes these shapes and types on every GPU from Ampere on."""
    fits = config.head_size % 8 == 0 and config.head_size <= 128 and config.context % 2 == 0
    return fits and config.fused_attention and config.compute_dtype == "bfloat16"


def implementation(config: Config, mesh: Mesh | None) -> Implementation:
    """Picks the implementation for training on `mesh`, or with no mesh for any other use.

    Only cuDNN's never stores the logits, which grow with the square of the context.
    `jax.nn.dot_product_attention` does not choose it by itself, and raises where it does not fit.
    """
    device = jax.local_devices()[0] if mesh is None else mesh.devices.flat[0]
    # NVIDIA's compute capability reads like "9.0", and AMD's like "gfx942".
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not major.isdigit() or config.compute_dtype != "bfloat16":
        return "xla"
    if int(major) < 8:
        # For bfloat16, JAX asks for a kind of product that GPUs before Ampere do not have.
        return "xla_float32"
    # Only for training: a sample may have an odd length, and a trace cannot see inside the kernel.
    return "cudnn" if mesh is not None and can_fuse(config) else "xla"


def attend(query: Array, key: Array, value: Array, scale: float, how: Implementation) -> Array:
    causal = functools.partial(jax.nn.dot_product_attention, scale=scale, is_causal=True)
    if how == "cudnn":
        # Its kernel refuses operands that the compiler has chosen to split in different ways.
        fused = functools.partial(causal, implementation="cudnn")
        return on_each_device(fused, (_BY_HEAD,) * 3, query, key, value)
    dtype = jnp.float32 if how == "xla_float32" else value.dtype
    return causal(*(x.astype(dtype) for x in (query, key, value))).astype(value.dtype)
