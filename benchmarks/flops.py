"""Finds a traced program's products. XLA's own cost analysis counts a loop's body only once."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax


def products(jaxpr: Any, platform: str, times: int = 1) -> Iterator[tuple[int, Any]]:
    """Each product that `platform` runs, and how often.

    Loops that end on the data count as not entered, as they are in an ordinary step.
    """
    for equation in jaxpr.eqns:
        given, name = equation.params, equation.primitive.name
        if name == "dot_general":
            yield times, equation
        elif platforms := given.get("branches_platforms"):
            here = [p is None or platform in p for p in platforms]
            yield from products(given["branches"][here.index(True)], platform, times)
        elif name != "while":
            for inner in (x for x in jax.tree.leaves(dict(given)) if hasattr(x, "eqns")):
                yield from products(inner, platform, times * given.get("length", 1))


def matmul_flops(jaxpr: Any) -> int:
    total = 0
    for times, product in products(jaxpr, jax.default_backend()):
        (summed, _), _ = product.params["dimension_numbers"]
        depth = math.prod(product.invars[0].aval.shape[axis] for axis in summed)
        total += times * 2 * depth * product.outvars[0].aval.size
    return total


def is_highest(product: Any) -> bool:
    """Whether a TPU takes six passes over it, in place of one."""
    return lax.Precision.HIGHEST in (product.params["precision"] or ())
