"""A jaxpr as one flat graph, with the bodies of calls, loops and branches written in place."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from optax_mup import _checks
from optax_mup._spec.reading import Shape
from optax_mup._spec.trace import constants
from optax_mup._spec.trace.plain import without_refs

_CALLS = {"jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "remat", "checkpoint"}
_CUSTOM = {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_vmap_call"}
_BODIES = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")
# The most entries of a closed-over array that are looked at, as of a scale for each head.
_SMALL = 1024
_ORDERS = {"sort", "top_k", "argmax", "argmin"}
_RANDOM = {"random_bits", "threefry2x32", "rng_bit_generator"}


@dataclass(eq=False)
class Loop:
    # Infinite for a `while_loop`.
    length: float
    # As its body sees them.
    carries: list["Node"] = field(default_factory=list)
    scanned: list["Node"] = field(default_factory=list)


class Manual(NamedTuple):
    mesh: Any
    axes: frozenset[str]


@dataclass(eq=False, slots=True)
class Node:
    """One array, and the operation that makes it."""

    op: str
    params: dict[str, Any]
    inputs: list["Node"]
    shape: Shape
    # Its place in the graph. Only a loop's carry has an input that comes later.
    order: int
    # Whether a gradient can pass through it.
    floating: bool
    # The equation, and which of its results this is.
    equation: Any = None
    result: int = 0
    loops: tuple[Loop, ...] = ()
    # The `shard_map` that it is in, so that it is only one device's part.
    manual: Manual | None = None
    # Its type, as JAX has it.
    aval: Any = None
    # What it depends on: parameters, the arguments, arrays that the function closes over, a loop's
    # step, random numbers.
    learned: bool = False
    data: bool = False
    captured: bool = False
    looped: bool = False
    random: bool = False
    # The parameters to which it passes a gradient, as one bit for each.
    trains: int = 0
    # Its entries, if they are known and either all equal or a ramp of indices.
    value: np.ndarray | None = None
    # Whether the outputs have a gradient for it, and the nodes through which they have.
    live: bool = False
    users: list["Node"] = field(default_factory=list)

    @property
    def outside(self) -> bool:
        """Whether it depends on an argument, or on an array that the function closes over."""
        return self.data or self.captured

    @property
    def in_shard(self) -> bool:
        return self.manual is not None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def constant(self) -> float | None:
        return None if self.value is None or self.value.ndim else float(self.value)

    def __repr__(self) -> str:
        return f"{self.op}#{self.order}{list(self.shape)}"


def ancestors(starts: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """`starts` and all that they are made from, as far as nodes pass the test."""
    found, waiting = set(), list(starts)
    while waiting:
        if (node := waiting.pop()) not in found and passes(node):
            found.add(node)
            waiting += node.inputs
    return found


class Graph:
    """The first inputs of `closed` are the parameters, in the order of `paths`.

    In a graph that is `runnable`, every node is what its equation makes of its inputs, so loops
    stay closed.
    """

    def __init__(self, closed: Any, paths: Sequence[str], runnable: bool = False) -> None:
        closed = without_refs(closed)
        self.nodes: list[Node] = []
        self._runnable, self._custom = runnable, False
        self._manual: Manual | None = None
        self._loops: tuple[Loop, ...] = ()
        self.inputs = [self._add("input", [], var.aval) for var in closed.jaxpr.invars]
        self.params = dict(zip(paths, self.inputs, strict=False))
        for i, node in enumerate(self.inputs):
            node.learned = i < len(paths) and node.floating
            node.data, node.trains = not node.learned, node.learned << i
        self.outputs = self._inline(closed, self.inputs)
        live = ancestors(self.outputs, lambda node: node.floating and node.op != "stop_gradient")
        for node in self.nodes:
            node.live = node in live
            for source in dict.fromkeys(node.inputs) if node.live else ():
                source.users.append(node)

    def _add(self, op: str, inputs: list[Node], aval: Any, **params: Any) -> Node:
        dtype = getattr(aval, "dtype", np.dtype(bool))
        # A custom derivative may pass a gradient through integers, as quantisation does.
        rounded = self._custom and op not in _ORDERS and any(x.floating for x in inputs)
        floating = jnp.issubdtype(dtype, jnp.number if rounded else jnp.inexact)
        shape = tuple(getattr(aval, "shape", ()))
        node = Node(op, params, inputs, shape, len(self.nodes), floating, loops=self._loops)
        node.manual, node.aval = self._manual, aval
        for source in inputs:
            node.learned |= source.learned
            node.data |= source.data
            node.captured |= source.captured
            node.looped |= source.looped
            node.random |= source.random
            node.trains |= source.trains if floating and op != "stop_gradient" else 0
        node.random = (node.random or op in _RANDOM) and not node.learned
        self.nodes.append(node)
        return node

    def _given(self, value: Any, aval: Any) -> Node:
        node = self._add("given", [], aval, value=value)
        plain = any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.floating, jnp.integer))
        if 0 < node.size <= _SMALL and plain and not _checks.is_traced(value):
            x = np.asarray(value).ravel().astype(float)
            # An array of zeros or ones is more likely a made-up batch than a constant.
            if node.size == 1 or (node.floating and (x == x[0]).all() and x[0] not in (0, 1)):
                node.value = np.asarray(x[0])
        is_complex = jnp.issubdtype(aval.dtype, jnp.complexfloating)
        node.captured = node.value is None and not (is_complex and node.size == 1)
        return node

    def _inline(self, body: Any, inputs: Sequence[Node]) -> list[Node]:
        jaxpr, given = getattr(body, "jaxpr", body), getattr(body, "consts", ())
        known = {v: self._given(x, v.aval) for v, x in zip(jaxpr.constvars, given, strict=True)}
        known |= zip(jaxpr.invars, inputs, strict=True)

        def read(var: Any) -> Node:
            return self._given(var.val, var.aval) if isinstance(var, Literal) else known[var]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            known |= zip(equation.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Node]) -> list[Node]:
        op, params = equation.primitive.name, equation.params
        avals = [var.aval for var in equation.outvars]
        if op in _CALLS and params.get("name") in ("softplus", "logaddexp") and not self._runnable:
            # Its body would look like any other nonlinearity.
            return [self._add("softplus", inputs, aval) for aval in avals]
        if op in _CALLS or op in _CUSTOM:
            outer, self._custom = self._custom, self._custom or op.startswith("custom_vjp")
            results = self._inline(next(params[key] for key in _BODIES if key in params), inputs)
            self._custom = outer
            return self._with_surrogates(results, inputs, avals) if op in _CUSTOM else results
        if op == "cond":
            sides = zip(*(self._inline(b, inputs[1:]) for b in params["branches"]), strict=True)
            pairs = zip(sides, avals, strict=True)
            return [self._add("select_n", [inputs[0], *each], aval) for each, aval in pairs]
        if not self._runnable:
            if op == "optimization_barrier":
                return inputs
            if op == "scan":
                return self._scan(params["jaxpr"], inputs, avals, Loop(params["length"]))
            if op == "while":
                own = inputs[params["cond_nconsts"] :]
                return self._scan(params["body_jaxpr"], own, avals, Loop(math.inf))
            if op == "shard_map":
                return self._shard_map(equation, inputs)
        # Left out, so that no pattern of neighbouring operations has to look past them.
        if op == "copy" or (op == "stop_gradient" and self._custom):
            return inputs
        results = [self._add(op, inputs, aval) for aval in avals]
        for i, node in enumerate(results):
            node.params, node.equation, node.result = params, equation, i
            node.value = constants.fold(op, [x.value for x in inputs], params, avals[i])
        return results

    def _with_surrogates(
        self, results: list[Node], inputs: list[Node], avals: list[Any]
    ) -> list[Node]:
        """A custom derivative may give a gradient where the forward pass shows none.

        A spiking neuron's `x > 0` is such a case. Each such input becomes an operand of a node that
        has the result's value. If their shapes differ, it is as opaque as a kernel.
        """
        for x in inputs:
            if x.trains & ~functools.reduce(operator.or_, (y.trains for y in results), 0):
                results = [
                    self._add("surrogate" if x.shape == y.shape else "custom_call", [y, x], aval)
                    if y.floating
                    else y
                    for y, aval in zip(results, avals, strict=True)
                ]
        return results

    def _shard_map(self, equation: Any, inputs: list[Node]) -> list[Node]:
        params, outer = equation.params, self._manual
        body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])
        axes = frozenset(a for v in body.invars for a in v.aval.sharding.mesh.manual_axes)
        self._manual = manual = Manual(outer.mesh if outer else params["mesh"], axes)
        given = zip(inputs, body.invars, params["in_specs"], strict=True)
        parts = [self._add("shard", [x], v.aval, by=manual, split=spec) for x, v, spec in given]
        made = zip(self._inline(body, parts), equation.outvars, params["out_specs"], strict=True)
        self._manual = outer
        return [self._add("shard", [x], v.aval, by=manual, join=spec) for x, v, spec in made]

    def _scan(self, body: Any, inputs: list[Node], avals: list[Any], loop: Loop) -> list[Node]:
        """Writes the body once. What is scanned over has one axis fewer inside it."""
        ins, outs = body.jaxpr.invars, body.jaxpr.outvars
        scanned = sum(len(x.shape) > v.aval.ndim for x, v in zip(inputs, ins, strict=True))
        carried = sum(a.ndim == v.aval.ndim for a, v in zip(avals, outs, strict=True))
        first, inner = len(ins) - scanned - carried, list(inputs)
        for i in range(first, len(ins)):
            if i < first + carried and outs[i - first] is ins[i]:
                continue
            op = "carry" if i < first + carried else "scanned"
            inner[i] = node = self._add(op, [inputs[i]], ins[i].aval)
            node.looped = True
            (loop.carries if op == "carry" else loop.scanned).append(node)
            if op == "carry" and node.floating:
                node.learned, node.data, node.random = any(x.learned for x in inputs), True, False
                node.trains = functools.reduce(operator.or_, (x.trains for x in inputs))
        outer, self._loops = self._loops, (*self._loops, loop)
        results = self._inline(body, inner)
        self._loops = outer
        for start, node, last in zip(
            inputs[first:], inner[first:], results[:carried], strict=False
        ):
            if node is not start:
                node.inputs.append(last)
        stacked = zip(results[carried:], avals[carried:], strict=True)
        return results[:carried] + [self._add("collected", [x], aval) for x, aval in stacked]
