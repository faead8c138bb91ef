"""`optax-mup train --dry-run`: compiles a step, and says what it needs."""

import math
from typing import Any

import jax
import numpy as np

from optax_mup._lab import terminal
from optax_mup._lab.config import BYTES, Config
from optax_mup._lab.data.sources import load_corpus
from optax_mup._lab.errors import UserError
from optax_mup._lab.train import cluster, sizes
from optax_mup._lab.train.learner import Learner
from optax_mup._lab.train.mesh import describe, make_mesh

# A step that needs a terabyte a device is not worth the minutes that compiling it could take.
_HOPELESS_BYTES = 10**12


def _bytes_a_device(tree: Any) -> int:
    shards = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree))
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in shards)


def _stand_ins(count: int) -> list[Any]:
    # These can be set only before JAX's first computation.
    if jax.config.jax_num_cpu_devices < count:  # pyright: ignore[reportAttributeAccessIssue]
        jax.config.update("jax_num_cpu_devices", count)
    jax.config.update("jax_platforms", "cpu")
    return jax.devices("cpu")[:count]


def dry_run(config: Config, devices: int | None) -> None:
    console, alone = terminal.console(), False
    if not devices:
        try:
            cluster.join(config)
        except UserError:
            alone = True
    mesh = make_mesh(config, _stand_ins(devices) if devices else None)
    console.quiet = not cluster.leads()
    vocabulary = config.vocabulary or (load_corpus(config).vocabulary if config.tokens else BYTES)
    count, tokens = sizes.parameters(config, vocabulary), config.batch_size * config.context
    console.print(describe(mesh))
    if alone or (not devices and mesh.size == 1 and -1 in config.mesh_sizes().values()):
        console.print("These are this machine's devices. `--devices N` plans for another number.")
    console.print(
        f"Parameters: {count:,}, or {count - vocabulary * config.width:,} without the embedding"
    )
    console.print(f"Tokens: {tokens:,} a step, and {tokens * config.steps:,} in all")
    console.print(f"FLOPs a step: {sizes.flops(config, vocabulary):.3g}, for the model's products")
    if (least := sizes.least_bytes(config, vocabulary, mesh)) > _HOPELESS_BYTES:
        raise UserError(
            f"the run needs at least {sizes.gigabytes(least)} a device, which none has. Make the "
            "model or the batch smaller, or the mesh larger."
        )
    learner = Learner(config, vocabulary, mesh)
    weights, state = _bytes_a_device(learner.params), _bytes_a_device(learner.opt_state)
    peak = sizes.peak_bytes(learner.compiled_step)
    console.print(
        f"Memory a device: {sizes.gigabytes(peak)}, of which {sizes.gigabytes(weights)} are "
        f"weights and {sizes.gigabytes(state)} the optimizer's state"
    )
    if mesh.local_devices[0].platform == "cpu":
        console.print(
            "The rest is as compiled for a CPU. A GPU or a TPU needs another amount, and far less "
            "with fused attention."
        )
    if not devices and (limit := sizes.capacity(mesh)):
        verdict = "fits" if peak <= limit else "does not fit"
        console.print(f"It {verdict} here, where a device has {sizes.gigabytes(limit)}.")
