"""Counts a program's matmul FLOPs. XLA's own cost analysis counts a loop's body only once."""

import math
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params


def matmul_flops(jaxpr: Any) -> int:
    """Loops that end on the data count as not entered, as they are in an ordinary step."""
    total = 0
    for equation in jaxpr.eqns:
        given, name = equation.params, equation.primitive.name
        if name == "dot_general":
            (summed, _), _ = given["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        elif platforms := given.get("branches_platforms"):
            here = [p is None or jax.default_backend() in p for p in platforms]
            total += matmul_flops(given["branches"][here.index(True)])
        elif name != "while":
            total += given.get("length", 1) * sum(map(matmul_flops, jaxprs_in_params(given)))
    return total
