"""What a config needs, in parameters, FLOPs and memory, and whether the devices have it."""

import math
from typing import Any

import jax
import psutil
from jax.sharding import Mesh

from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError

_FLOAT32 = 4
# Fitted to steps compiled for H100s: what a block keeps for the backward pass, for each token and
# feature, and what the loss holds. `make h100-trainer` sets the estimate beside the compiler's.
_BLOCK_BYTES, _LOSS_BYTES = 52, 1.5e9
LESS_MEMORY = (
    "Make the model smaller or raise `mesh_fsdp`; for the batch, raise `accumulation_steps` or set "
    "`remat`. `--dry-run` shows the sizes."
)


def _hidden(config: Config) -> int:
    """The entries of the blocks' matrices."""
    mlp = config.experts * (2 * config.width + 1) if config.experts else 8 * config.width
    return config.layers * config.width * (4 * config.width + mlp)


def parameters(config: Config, vocabulary: int) -> int:
    return _hidden(config) + config.width * (2 * vocabulary + 2 * config.layers + 1)


def flops(config: Config, vocabulary: int) -> int:
    """The FLOPs of the model's products in a step, both passes, with attention unmasked."""
    attention = 2 * config.layers * config.context * config.width
    of_token = _hidden(config) + config.width * vocabulary + attention
    return 6 * of_token * config.batch_tokens


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{0 if size >= 1e11 else 2 if size >= 1e8 else 4}f} GB"


def capacity(mesh: Mesh) -> int | None:
    """The bytes that one device may use, if that is known."""
    device = mesh.local_devices[0]
    if device.platform == "cpu":
        return (psutil.virtual_memory().total + psutil.swap_memory().total) // len(
            mesh.local_devices
        )
    return (device.memory_stats() or {}).get("bytes_limit")


def _tokens_at_once(config: Config, mesh: Mesh) -> int:
    return config.part_size * config.context // (mesh.shape["data"] * mesh.shape["fsdp"])


def least_bytes(config: Config, vocabulary: int, mesh: Mesh) -> int:
    """A floor for one device, known before anything is traced.

    It counts the weights, their momenta, the batch and the input of each block.
    """
    weights = 2 * parameters(config, vocabulary) // (mesh.shape["fsdp"] * mesh.shape["tensor"])
    of_token = config.accumulation_steps + config.layers * config.width
    return _FLOAT32 * (weights + _tokens_at_once(config, mesh) * of_token)


def bytes_a_device(tree: Any) -> int:
    shards = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree))
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)


def gpu_estimate(config: Config, params: Any, opt_state: Any, mesh: Mesh) -> float:
    """A device's bytes in bfloat16 with fused attention, for planning where there is no GPU."""
    weights, state = bytes_a_device(params), bytes_a_device(opt_state)
    gradients = weights * (2 if config.accumulation_steps > 1 else 1)
    kept = _BLOCK_BYTES * config.layers
    if config.remat:
        kept = _FLOAT32 * config.layers + _BLOCK_BYTES
    activations = _tokens_at_once(config, mesh) * config.width * kept
    # The weights have a copy in bfloat16.
    return 1.5 * weights + state + gradients + activations + _LOSS_BYTES


def peak_bytes(compiled: Any) -> int:
    """The peak memory of one device, as the compiler has laid the step out."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


def require_room(needed: int, mesh: Mesh) -> None:
    """Refuses a run that cannot fit. On a CPU it would be killed later, with no message."""
    if (limit := capacity(mesh)) and needed > limit:
        raise UserError(
            f"the run needs at least {gigabytes(needed)} a device, and each has "
            f"{gigabytes(limit)}. {LESS_MEMORY}"
        )


def require_least_room(config: Config, vocabulary: int, mesh: Mesh) -> None:
    """Refuses at once a run that is far too large, which could take minutes to trace."""
    require_room(least_bytes(config, vocabulary, mesh), mesh)
