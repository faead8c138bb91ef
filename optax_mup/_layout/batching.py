"""Runs a function of one matrix on every slice and piece of many parameters.

Leaves of one form are stacked, and stacks are packed into waves that fit a memory budget.
"""

import collections
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh

from optax_mup._layout import deal, sharding
from optax_mup._layout.kernels import Kernel
from optax_mup._layout.leaf import Leaf
from optax_mup._layout.pieces import MATRICES, Fields, model_matrix
from optax_mup._layout.wave import Stack, run_wave
from optax_mup._linalg import products

# The bytes of one field's matrices that a device holds in stacks at a time.
WAVE_BYTES = 2**28


class Job(NamedTuple):
    kernel: Kernel
    leaf: Leaf
    fields: dict[str, Any]


def _is_whole(kernel: Kernel, leaf: Leaf) -> bool:
    return leaf.hidden and not kernel.entrywise


def _kind(job: Job, mesh: AbstractMesh) -> Hashable:
    """What the jobs of one stack share."""
    # Specs on Auto axes cannot be seen, but `query` is sharded alike in every layer.
    name = (
        re.sub(r"\d+", "", job.leaf.path) if sharding.devices(mesh) > 1 and mesh.auto_axes else ""
    )
    matrix = jax.typeof(model_matrix(job.fields))
    return job.kernel, job.leaf.form, tuple(job.fields), matrix.dtype, matrix.sharding.spec, name


def _bytes(job: Job) -> int:
    return (
        math.prod(job.leaf.shape) * products.working_dtype(model_matrix(job.fields).dtype).itemsize
    )


def _waves(jobs: Sequence[Job], mesh: AbstractMesh) -> Iterator[list[list[Job]]]:
    kinds = collections.defaultdict(list)
    for job in jobs:
        kinds[_kind(job, mesh)].append(job)
    devices = sharding.devices(mesh)
    budget, wave, held = WAVE_BYTES * devices, [], 0
    for same in kinds.values():
        size = _bytes(same[0])
        # A multiple of `unit` leaves divides evenly among the devices. Equal stacks share a trace.
        unit = devices // math.gcd(devices, math.prod(same[0].leaf.stack_shape))
        stacks = math.ceil(len(same) / unit / max(budget // (size * unit), 1))
        length = unit * math.ceil(len(same) / unit / stacks)
        for start in range(0, len(same), length):
            stack = same[start : start + length]
            if wave and held + size * len(stack) > budget:
                yield wave
                wave, held = [], 0
            wave, held = [*wave, stack], held + size * len(stack)
    if wave:
        yield wave


def _described(same: Sequence[Job]) -> Stack:
    kernel, leaf, fields = same[0]
    return Stack(kernel, leaf.form, deal.stack_axes(leaf, len(same), model_matrix(fields)))


def run_jobs(jobs: Sequence[Job], **shared: Array) -> dict[str, Fields]:
    """Each job's result by path, in float32 or float64. Every kernel also gets `shared`."""
    matrices = [(job, name) for job in jobs for name in MATRICES if name in job.fields]
    for job, name in matrices:
        sharding.refuse_shards(job.leaf.path, name, job.fields[name])
    mesh = sharding.mesh_of(job.fields[name] for job, name in matrices)
    results = {}
    for whole in (False, True):
        turn = None
        for wave in _waves([j for j in jobs if _is_whole(j.kernel, j.leaf) == whole], mesh):
            plan = tuple(map(_described, wave))
            inputs = [[job.fields for job in stack] for stack in wave]
            found, turn = run_wave(plan, whole, mesh, inputs, shared, turn)
            for stack, each in zip(wave, found, strict=True):
                results |= zip((job.leaf.path for job in stack), each, strict=True)
    return results
