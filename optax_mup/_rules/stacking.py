"""Lets the recipe treat many small, alike parameters as one scanned parameter.

Each would otherwise cost some twenty kernels, which take longer to compile and to launch than to
run. They are stacked only within an update, so no checkpoint depends on which of them are.
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from optax_mup._engine import kept_in_place
from optax_mup._linalg.workarounds import unstack_with_one_kernel
from optax_mup._rules import packing
from optax_mup._rules.constraint import LABEL
from optax_mup._rules.flat import FlatTransformation, Model
from optax_mup._rules.states import WhiteningState
from optax_mup._spec import ParamSpec
from optax_mup._trees import Arrays, flatten

# As in `Model.stacks`.
Stacks = dict[str, list[str]]

_FEWEST = 8
# Stacking copies the weights, the gradients and the state, so it is only for this many entries.
_LARGEST_LEAF, _LARGEST_STACK = 2**18, 2**26
# The fields that hold an array like each parameter.
_MIRRORS = {
    optax.TraceState: ("trace",),
    optax.ScaleByAdamState: ("mu", "nu"),
    WhiteningState: ("whitener",),
}


def stacks_of(model: Model) -> Stacks:
    """The paths to stack. Only neighbours in `packing.py` qualify, so that a stack is one slice."""
    specs, stacks = {spec.path: spec for spec in model.specs}, {}

    def kind(path: str) -> Hashable:
        arrays = (each[path] for each in (model.tree.arrays, model.weights) if path in each)
        spec = dataclasses.replace(specs[path], path="")
        return spec, spec.sharding_hint, *map(jax.typeof, arrays)

    for _, same in itertools.groupby(packing.index_of(model.specs), kind):
        paths = list(same)
        spec, size = specs[paths[0]], math.prod(specs[paths[0]].shape)
        small = size <= min(_LARGEST_LEAF, _LARGEST_STACK / len(paths))
        if len(paths) >= _FEWEST and small and not spec.stack_axes:
            stacks[spec.path] = paths
    return stacks


def _stacked(arrays: Arrays, stacks: Stacks) -> Arrays:
    arrays = dict(arrays)
    for first, paths in stacks.items():
        if all(path in arrays for path in paths):
            arrays[first] = jnp.stack([arrays.pop(path) for path in paths])
    return arrays


def _unstacked(arrays: Arrays, stacks: Stacks) -> Arrays:
    arrays = dict(arrays)
    for first in filter(arrays.__contains__, stacks):
        arrays |= zip(stacks[first], unstack_with_one_kernel(arrays[first]), strict=True)
    return arrays


def as_scanned(model: Model, stacks: Stacks) -> Model:
    """The model with each stack as one scanned parameter. Its `tree` is left as it was."""

    def scanned(spec: ParamSpec) -> ParamSpec:
        if spec.path not in stacks:
            return spec
        ins, outs = (tuple(axis + 1 for axis in axes) for axes in (spec.in_axes, spec.out_axes))
        shape = (len(stacks[spec.path]), *spec.shape)
        return dataclasses.replace(spec, shape=shape, in_axes=ins, out_axes=outs, stack_axes=(0,))

    merged = {path for paths in stacks.values() for path in paths[1:]}
    specs = tuple(scanned(spec) for spec in model.specs if spec.path not in merged)
    weights, halves = (_stacked(dict(each), stacks) for each in (model.weights, model.halves))
    return model._replace(specs=specs, weights=weights, halves=halves, stacks=stacks)


def _map_mirrors(function: Callable[..., Any], *states: Any) -> Any:
    """Applies `function` to each of the `_MIRRORS` fields of a chain's states."""

    def mapped(node: Any, *others: Any) -> Any:
        each = {
            name: function(*(getattr(own, name) for own in (node, *others)))
            for name in _MIRRORS.get(type(node), ())
        }
        return node._replace(**each) if each else node

    return jax.tree.map(mapped, *states, is_leaf=lambda x: type(x) in _MIRRORS)


def with_stacks(rule: FlatTransformation) -> FlatTransformation:
    """`rule`, with the updates, weights and state stacked before it and unstacked after."""

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        if not (stacks := stacks_of(model)):
            return rule.update(updates, state, model)
        steps = _stacked(updates, stacks)

        def fewer(mirror: Any) -> Arrays:
            arrays = _stacked(flatten(mirror).arrays, stacks)
            return {path: arrays.get(path, optax.MaskedNode()) for path in steps}

        def restored(new: Any, old: Any) -> Any:
            flat, arrays = flatten(old), _unstacked(flatten(new).arrays, stacks)
            moved = {p: arrays[p] for p in itertools.chain(*stacks.values()) if p in arrays}
            return flat.replace(arrays | kept_in_place(moved, flat.arrays))

        scanned = as_scanned(model, stacks)._replace(tree=flatten(steps))
        steps, new = rule.update(steps, _map_mirrors(fewer, state), scanned)
        return _unstacked(_labelled(steps, stacks), stacks), _map_mirrors(restored, new, state)

    return FlatTransformation(rule.init, update)


def _labelled(steps: Arrays, stacks: Stacks) -> dict[str, Array]:
    """Tells `check_chain` whose steps the constraint saw in each stack."""
    return steps | {
        first: checkpoint_name(steps[first], f"{LABEL}:stack:{json.dumps(paths)}")
        for first, paths in stacks.items()
    }
