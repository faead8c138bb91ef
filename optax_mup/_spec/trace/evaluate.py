"""Computes the values of a graph's nodes.

A loop whose body is written out takes a single step. Inside a `shard_map`, every device works
on the first device's part, so that a value is an ordinary, replicated array.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from optax_mup._spec.trace.graph import Manual, Node

Values = dict[Node, Any]


def rms(x: Any) -> jax.Array:
    return jnp.sqrt(jnp.mean(jnp.square(jnp.abs(x).astype(jnp.float32))))


def zeros_like(node: Node) -> jax.Array:
    """With the node's dtype, and its sharding on Explicit mesh axes."""
    return jnp.zeros(node.shape, node.aval.dtype) if node.manual else ad.zeros_like_aval(node.aval)


def operands(node: Node) -> list[Node]:
    return node.inputs[:1] if node.op == "carry" else node.inputs


def _by_parts(manual: Manual, function: Callable[..., Any], split: Any, join: Any) -> Any:
    mesh, axes = manual
    return jax.shard_map(
        function, mesh=mesh, in_specs=split, out_specs=join, axis_names=axes, check_vma=False
    )


def _bind(node: Node, given: list[Any]) -> list[Any]:
    if not node.manual:
        return _call(node, *given)
    if node.op == "pvary":
        return given
    call = functools.partial(_call, node)
    if node.op == "psum_invariant":
        # This form of the sum needs the types of varying arrays, which are switched off here.
        call = lambda *parts: jax.lax.psum(list(parts), node.params["axes"])  # noqa: E731
    return _by_parts(node.manual, call, jax.P(), jax.P())(*given)


def _first_part(axes: frozenset[str], x: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    names = tuple(sorted(axes))
    return jax.lax.psum(jnp.where(jax.lax.axis_index(names) == 0, x, 0), names)


def _call(node: Node, *given: Any) -> list[Any]:
    primitive = node.equation.primitive
    # Older versions of JAX return the functions among the parameters separately.
    found = primitive.get_bind_params(node.equation.params)
    functions, params = found if isinstance(found, tuple) else ((), found)
    results = primitive.bind(*functions, *given, **params)
    return list(results) if primitive.multiple_results else [results]


def _without_equation(node: Node, given: list[Any], moment: float) -> Any:
    """The value of a node that the graph itself has added, from those of its `operands`."""
    match node.op:
        case "given":
            return node.params["value"]
        case "shard" if "split" in node.params:
            first = functools.partial(_first_part, node.params["by"].axes)
            return _by_parts(node.params["by"], first, node.params["split"], jax.P())(given[0])
        case "shard":
            return _by_parts(node.params["by"], lambda x: x, jax.P(), node.params["join"])(given[0])
        case "select_n":
            return jax.lax.select_n(*given)
        case "softplus":
            return jnp.logaddexp(given[0], given[1] if given[1:] else 0)
        case "scanned":
            return given[0][int(moment * len(given[0]))]
        case "collected":
            return jnp.broadcast_to(given[0], node.shape)
    return given[0]


def evaluate(wanted: Iterable[Node], known: Mapping[Node, Any], moment: float = 0) -> Values:
    """`known`, which holds the graph's inputs, with `wanted` and all that they are made from.

    Loops take the slice of their inputs that is this `moment`, from 0 to 1, of the way through.
    """
    values, needed, waiting = dict(known), set[Node](), list(wanted)
    while waiting:
        if (node := waiting.pop()) not in needed and node not in values:
            needed.add(node)
            waiting += operands(node)
    latest, results = None, []
    for node in sorted(needed, key=lambda x: x.order):
        given = [values[x] for x in operands(node)]
        if not node.equation:
            values[node] = _without_equation(node, given, moment)
            continue
        # The results of one equation share their list of operands.
        if operands(node) is not latest:
            latest, results = operands(node), _bind(node, given)
        values[node] = results[node.result]
    return values
