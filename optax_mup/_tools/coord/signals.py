"""Picks the activations to watch from a trace of the loss, and computes them."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_mup._spec.trace.attention import Attention
from optax_mup._spec.trace.evaluate import evaluate, rms
from optax_mup._spec.trace.factors import Factors
from optax_mup._spec.trace.graph import Graph, Node
from optax_mup._spec.trace.roles import Roles
from optax_mup._tools.coord.capture import LABEL, naming
from optax_mup._tools.coord.slopes import ATTENTION, EMBEDDING, LOGITS, STREAM
from optax_mup._tools.coord.upstream import scaled_branches, upstream
from optax_mup._trees import flatten


class _Signal(NamedTuple):
    name: str
    node: Node
    # One of the four that every model of any depth shares, or "" for a layer.
    kind: str = ""
    # The parameter to look at if it goes wrong.
    source: str = ""
    attention: Attention | None = None


def _layers(roles: Roles, factors: Factors) -> Iterator[_Signal]:
    """Flax's modules by their names, or else each matrix and table by its path."""
    names = (x for x in roles.graph.nodes if x.op == "name" and x.params["name"].startswith(LABEL))
    if modules := [_Signal(x.params["name"].removeprefix(LABEL), x) for x in names]:
        yield from modules
        return
    for path, uses in roles.uses.by_path.items():
        for use in uses:
            last = use.kind == "product" and use.node in roles.structure.last
            if use.kind in ("lookup", "product", "window") and not (use.inner or last):
                yield _Signal(path or "the array", factors.after(use)[0], source=path)


def _landmarks(roles: Roles, factors: Factors) -> Iterator[_Signal]:
    structure = roles.structure
    tables = [use for own in roles.uses.by_path.values() for use in own if use.kind == "lookup"]
    tables = [use for use in tables if not roles.found[use.path].preset]
    starts = [x.skip for node, x in structure.residuals.items() if node is x.stream]
    if tables:
        start = starts[0] if starts and starts[0].learned else factors.after(tables[0])[0]
        yield _Signal(EMBEDDING, start, EMBEDDING, tables[0].path)
    for attention in structure.attentions.values():
        yield _Signal(
            ATTENTION, attention.logits, ATTENTION, factors.source(attention.query), attention
        )
    longest = max(structure.lengths.values(), default=0)
    for node, residual in structure.residuals.items():
        if residual.depth == structure.lengths[residual.stream] >= min(longest, 2):
            yield _Signal(STREAM, node, STREAM, factors.source(residual.branch))
    for use in factors.last_products():
        yield _Signal(LOGITS, factors.after(use)[0], LOGITS, use.path)


class Signals:
    """The activations of `loss(params, batch)`. Without `layers`, only the four shared kinds."""

    def __init__(self, loss: Callable[..., Any], params: Any, batch: Any, layers: bool) -> None:
        flat, (self._batch, structure) = flatten(params), jax.tree.flatten(batch)

        def traced(weights: list[Any], batch: list[Any]) -> Any:
            weighted = flat.replace(dict(zip(flat.arrays, weights, strict=True)))
            return loss(weighted, structure.unflatten(batch))

        with naming():
            closed = jax.make_jaxpr(traced)(list(flat.arrays.values()), self._batch)
        if [aval.shape for aval in closed.out_avals] != [()]:
            raise TypeError("`loss` must return a single number, with no other outputs beside it.")
        roles = Roles(graph := Graph(closed, list(flat.arrays), runnable=True))
        factors = Factors(roles, {})
        shared = list(_landmarks(roles, factors))
        nodes = {x.node for x in shared}
        # A module's row always stays, since programs look it up by its name.
        own = [x for x in _layers(roles, factors) if layers and not (x.source and x.node in nodes)]
        # The stream hides a branch that fades, so one with a constant of its own needs a row.
        branches = scaled_branches(nodes | {x.node for x in own}, roles) if layers else []
        shared += [_Signal("branch", node) for node in branches]
        # A layer of the model may itself be called "embedding", and keeps that name.
        taken = {x.name for x in own}
        found = [x._replace(name=f"the {x.name}") if x.name in taken else x for x in shared] + own
        found.sort(key=lambda signal: signal.node.order)
        calls, before = collections.Counter(x.name for x in found), collections.Counter()
        self._signals: dict[str, _Signal] = {}
        for signal in found:
            number = f"[{before[signal.name]}]" if calls[signal.name] > 1 else ""
            self._signals[signal.name + number] = signal
            before[signal.name] += 1
        # The matrices whose outputs are made where the trace cannot look, as in a kernel.
        self.unseen = [path for path, x in roles.unclear.items() if len(x.shape) > 1 and layers]
        watched = {x.node for x in found}
        self._upstream = {k: upstream(x.node, watched, roles) for k, x in self._signals.items()}
        # A layer's `factor` is how much of its size would be a muP factor, with `infer_layout`.
        self.facts = {
            name: {
                "kind": x.kind,
                "source": x.source,
                "factor": (not x.kind and factors.size(x.node)) or 1.0,
                "groups": self._upstream[name].groups,
            }
            for name, x in self._signals.items()
        }
        # For each matrix and table, an axis along which its entries were drawn alike.
        self.inner_axes = {
            path: max(axes, key=flat.arrays[path].shape.__getitem__)
            for path, x in roles.found.items()
            if not x.preset
            if (axes := x.out_axes if x.role == "embedding" else x.in_axes)
        }
        self._attentions = {name: x.attention for name, x in self._signals.items() if x.attention}
        sized = [node for x in self._attentions.values() for node in (x.query, x.key)]
        sized += [node for x in self._upstream.values() for node in x.inputs]
        self._sized = list(dict.fromkeys(sized))

        @jax.jit
        def compute(inputs: list[Any]) -> tuple[list[Array], list[Array]]:
            known = dict(zip(graph.inputs, inputs, strict=True))
            values = evaluate([*watched, *self._sized], known)
            whole = [jnp.asarray(values[x.node], jnp.float32) for x in self._signals.values()]
            return whole, [rms(values[node]) for node in self._sized]

        self._compute = compute

    def of(self, params: Any) -> tuple[dict[str, np.ndarray], dict[str, dict[str, float]]]:
        """Each activation, and numbers about it.

        "inputs" is the size that its inputs alone would give it, but for a constant. An attention's
        "reaches" is the logit that it gives a query aligned with its key.
        """
        given = [*flatten(params).arrays.values(), *self._batch]
        whole, sizes = jax.device_get(self._compute(given))
        size = dict(zip(self._sized, map(float, sizes), strict=True))
        numbers = {}
        for name, x in self._upstream.items():
            # A branch that starts at zero says nothing of the size of a sum.
            inputs = math.prod([size[node] or 1 for node in x.inputs] * x.power)
            numbers[name] = {"inputs": x.factor * inputs}
        for name, x in self._attentions.items():
            numbers[name]["reaches"] = x.multiplier * x.head_size * size[x.query] * size[x.key]
        return dict(zip(self._signals, whole, strict=True)), numbers
