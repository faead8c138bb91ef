"""`optax-mup train --dry-run`: compiles a step, and says what it needs."""

from typing import Any

import jax
from jax.sharding import Mesh
from rich.console import Console

from optax_mup._lab import terminal
from optax_mup._lab.config import BYTES, Config
from optax_mup._lab.data.sources import load_corpus
from optax_mup._lab.errors import UserError
from optax_mup._lab.train import attention, cluster, sizes
from optax_mup._lab.train.learner import Learner
from optax_mup._lab.train.mesh import describe, make_mesh

# A step that needs a terabyte a device is not worth the minutes that compiling it could take.
_HOPELESS_BYTES = 10**12


def _stand_ins(count: int) -> list[Any]:
    # These can be set only before JAX's first computation.
    if jax.config.jax_num_cpu_devices < count:  # pyright: ignore[reportAttributeAccessIssue]
        jax.config.update("jax_num_cpu_devices", count)
    jax.config.update("jax_platforms", "cpu")
    return jax.devices("cpu")[:count]


def _memory(console: Console, learner: Learner, mesh: Mesh, here: bool) -> None:
    config, size = learner.config, sizes.gigabytes
    weights, state = map(sizes.bytes_a_device, (learner.params, learner.opt_state))
    console.print(f"Memory a device: {size(weights)} of weights, {size(state)} of optimizer state")
    device, peak = mesh.local_devices[0], sizes.peak_bytes(learner.compiled_step)
    line = f"  In a step, as compiled for {device.device_kind}: {size(peak)}"
    if here and (limit := sizes.capacity(mesh)):
        line += f". It {'fits' if peak <= limit else 'does not fit'} in the {size(limit)} here"
    console.print(line)
    # A CPU stores attention's logits and widens bfloat16, so its figure says little of a GPU's.
    if device.platform == "cpu" and attention.can_fuse(config) and not config.experts:
        estimate = sizes.gpu_estimate(config, learner.params, learner.opt_state, mesh)
        console.print(f"  In a step, estimated for a GPU with fused attention: {size(estimate)}")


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
    count, tokens = sizes.parameters(config, vocabulary), config.batch_tokens
    console.print(describe(mesh))
    if alone or (not devices and mesh.size == 1 and -1 in config.mesh_sizes().values()):
        console.print("These are this machine's devices. `--devices N` plans for another number.")
    elif devices and mesh.size < devices:
        console.print(f"That leaves {devices - mesh.size} idle. `--mesh-fsdp -1` uses them all.")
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
    _memory(console, Learner(config, vocabulary, mesh), mesh, here=not devices)
