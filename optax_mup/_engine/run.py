"""Runs a function of one matrix on every slice and piece of many parameters.

Leaves of one shape and role are stacked. Stacks are packed into groups that fit a memory budget,
and the groups run one after another.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from optax_mup._engine import sharding
from optax_mup._engine.devices import Stack, stack_axes
from optax_mup._engine.group import run_group
from optax_mup._engine.job import MATRICES, Fields, Job, main_matrix, state_bytes
from optax_mup._linalg import products
from optax_mup._spec import ParamSpec

# The bytes of one field's matrices that a device holds in stacks at a time.
GROUP_BYTES = 2**29


def _is_whole(job: Job) -> bool:
    return job.spec.hidden and not job.rule.entrywise


def _batch_key(spec: ParamSpec) -> ParamSpec:
    """The spec without its path and factors, which is equal for leaves that can be stacked."""
    plain = {"scale": 1.0, "radius": None, "lr_multiplier": 1.0, "step_scaling": "mup"}
    plain |= {"layer_multipliers": (), "decay_multiplier": None}
    return dataclasses.replace(spec, path="", piece_scales=(), offset=0.0, **plain)


def _kind(job: Job, mesh: AbstractMesh) -> Hashable:
    """What the jobs of one stack share."""
    hidden_specs = sharding.hides_specs(mesh)
    family = job.spec.sharding_hint.family if hidden_specs else ""
    matrix, key = jax.typeof(main_matrix(job.fields)), _batch_key(job.spec)
    return job.rule, key, tuple(job.fields), matrix.dtype, matrix.sharding.spec, family


def _bytes(jobs: Sequence[Job]) -> int:
    """The size of the largest field of a stack of these jobs."""
    dtype = products.working_dtype(main_matrix(jobs[0].fields).dtype)
    matrix = math.prod(jobs[0].spec.shape) * dtype.itemsize
    return len(jobs) * max(matrix, state_bytes(jobs[0].fields))


def _stacks(same: list[Job], devices: int) -> Iterator[list[Job]]:
    """Cuts jobs of one kind into stacks that fit the budget, of equal length to share a trace."""
    # A multiple of `unit` leaves divides evenly among the devices.
    unit = devices // math.gcd(devices, math.prod(same[0].spec.stack_shape))
    fitting = max(GROUP_BYTES * devices // (_bytes(same[:1]) * unit), 1)
    length = unit * math.ceil(len(same) / unit / math.ceil(len(same) / unit / fitting))
    return (same[start : start + length] for start in range(0, len(same), length))


def _groups(jobs: Sequence[Job], mesh: AbstractMesh) -> Iterator[list[list[Job]]]:
    """Packs stacks into groups. Those of one matrix shape stay together, to share a batch."""
    shapes = collections.defaultdict(lambda: collections.defaultdict(list))
    for job in jobs:
        sides = sorted((sum(job.spec.in_sizes), sum(job.spec.out_sizes)))
        shapes[tuple(sides)][_kind(job, mesh)].append(job)
    devices = sharding.devices(mesh)
    budget, group, held = GROUP_BYTES * devices, [], 0
    for _, kinds in sorted(shapes.items()):
        stacks = [stack for same in kinds.values() for stack in _stacks(same, devices)]
        for i, stack in enumerate(stacks):
            needed = _bytes(stack) if i else sum(map(_bytes, stacks))
            if group and held + needed > budget:
                yield group
                group, held = [], 0
            group, held = [*group, stack], held + _bytes(stack)
    if group:
        yield group


def _described(same: Sequence[Job]) -> Stack:
    rule, spec, fields, _ = same[0]
    return Stack(rule, _batch_key(spec), stack_axes(spec, len(same), main_matrix(fields)))


def run_jobs(
    jobs: Sequence[Job], ns_dtype: jnp.dtype | None = None, **shared: Any
) -> dict[str, Fields]:
    """Each job's result by path, in float32 or float64. Every rule also gets `shared`."""
    matrices = [(job, name) for job in jobs for name in MATRICES if name in job.fields]
    for job, name in matrices:
        sharding.refuse_shards(job.spec.path, name, job.fields[name])
    mesh = sharding.mesh_of(job.fields[name] for job, name in matrices)
    results = {}
    for whole in (False, True):
        after = None
        for group in _groups([job for job in jobs if _is_whole(job) == whole], mesh):
            plan = tuple(map(_described, group))
            inputs = [[job.fields for job in stack] for stack in group]
            found, after = run_group(plan, whole, ns_dtype, mesh, inputs, shared, after)
            for stack, each in zip(group, found, strict=True):
                results |= zip((job.spec.path for job in stack), each, strict=True)
    for job in jobs:
        if job.factor is not None:
            result = results[job.spec.path]
            result["update"] *= jnp.asarray(job.factor, result["update"].dtype)
    return results
