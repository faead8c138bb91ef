"""Finds, for each activation, the parameters that set its size: its sources.

In `q = 0.5 * (x @ w)`, the source of `q` is `w`, with a multiplier of 0.5. To make `q` twice as
large, `factors.py` doubles the scale of `w`. Sources pass through whatever is linear, and start
afresh at each matrix, table and gain.
"""

import math
from typing import NamedTuple

from optax_mup._spec.param import DEFAULT_SCALES
from optax_mup._spec.reading import fan
from optax_mup._spec.trace import ops
from optax_mup._spec.trace.graph import Node, ancestors
from optax_mup._spec.trace.roles import Roles
from optax_mup._spec.trace.uses import Use
from optax_mup._spec.trace.views import Selection


class Source(NamedTuple):
    multiplier: float
    # Which of the parameter's features these are. None stands for all.
    selections: frozenset[Selection] | None = None
    # With the key None: a frozen matrix sets the size, which is then as it was pretrained.
    frozen: bool = False


# The key None stands for a norm with no gain, whose size no parameter can change.
Sources = dict[Use | None, Source]

# A small input to each of these gives a proportionally small output.
_PROPORTIONAL = ops.MOVES | ops.JOINS | ops.SUMS | ops.COMPLEX | ops.CLIPS
_PROPORTIONAL |= {"neg", "gather", "reduce_sum", "sort", "tanh", "psum", "psum_invariant", "carry"}
_PROPORTIONAL |= {"expm1", "all_to_all", "ragged_all_to_all", "reduce_scatter", "ppermute"}
_CEILINGS = {"erfc": 2.0, "erf": 1.0, "tanh": 1.0, "logistic": 1.0}


def _joined(parts: list[Sources], factor: float = 1.0) -> Sources:
    """The sources of all parts, times `factor`. A repeated one keeps its larger multiplier."""
    found: Sources = {}
    for use, source in (item for part in parts for item in part.items()):
        if use not in found or found[use].multiplier < source.multiplier * factor:
            found[use] = source._replace(multiplier=source.multiplier * factor)
    return found


def relative_size(roles: Roles, use: Use) -> float:
    """The size of a normalised matrix at a gain of 1, over the size that muP asks for."""
    fan_in, reading = fan(roles.graph.params[use.path].shape, use.ins), roles.found.get(use.path)
    is_head = reading and reading.role != "hidden"
    wanted = DEFAULT_SCALES["head"] / fan_in if is_head else fan_in**-0.5
    rms = roles.normalised[use].rms
    return abs(use.held.multiplier) if math.isnan(rms) else rms / wanted


def _when_open(gate: Node, x: list[Node]) -> float | None:
    """The value of an activation function's own gate for a large `x`, if this is such a gate.

    The exact GELU is `0.5 x erfc(-x / √2)`. Its gate opens to 2, so its 0.5 is no multiplier.
    `x` lists the activation's moved and scaled copies.
    """
    if scaled := ops.constant_factor(gate):
        value = _when_open(scaled[0], x)
        return value and value * scaled[1]
    constants = [own.constant for own in gate.inputs if own.constant is not None]
    if gate.op in ops.COPIES or (gate.op == "add" and constants):
        value = _when_open(next(own for own in gate.inputs if own.constant is None), x)
        return value and value + sum(constants)
    near = ancestors([gate], lambda own: own.op in ops.ENTRYWISE and own.order > x[-1].order)
    if not any(y in x for own in near for y in own.inputs):
        return None
    return max(constants, default=None) if gate.op == "min" else _CEILINGS.get(gate.op)


def is_pretrained(sources: Sources) -> bool:
    return None in sources and sources[None].frozen


def find_sources(roles: Roles) -> dict[Node, Sources]:
    """Leaves out the activations that no parameter scales, such as the stream or a softmax."""
    known: dict[Node, Sources] = {}
    # Flax computes a norm as `x * (gain * rsqrt(variance))`. These nodes are the part in brackets.
    gained_statistics: set[Node] = set()

    def adjustable(use: Use) -> bool:
        found = roles.found.get(use.path)
        return found is not None and not found.preset and not use.inner

    normalised = {found.node: (use, found) for use, found in roles.normalised.items()}

    def made_at(node: Node) -> int:
        return max(use.node.order if use else 0 for use in known[node])

    def multiplied(node: Node, operands: list[Node]) -> Sources | None:
        """The sources of a product of two activations, which are those of one of them."""
        # After a norm, the size of its input no longer matters: only its gain does, if it has one.
        for x in operands:
            if not gained_statistics.isdisjoint(ops.origin(x)):
                return known.get(x)
            if node.op not in ops.DOTS and (size := ops.norm_size(x)):
                return {None: Source(size)}
        # Otherwise one side is a gate, which is left as its author made it. The other side is the
        # one with more entries, or of two alike the one whose matrix came later.
        able = [x for x in (operands[:1] if node.op == "div" else operands) if x in known]
        if len(able) == 1 and node.op == "mul":
            gate = operands[operands[0] is able[0]]
            return _joined([known[able[0]]], _when_open(gate, ops.origin(able[0])) or 1)
        return known[max(able, key=lambda x: (x.size, made_at(x)))] if able else None

    def of(node: Node) -> Sources | None:
        """The sources of a node, from the parameters that it uses and the sources of its inputs."""
        uses = list(filter(adjustable, roles.uses.by_node(node)))
        products = roles.uses.by_node(node, "product")
        own: Sources = {use: Source(abs(use.held.multiplier)) for use in uses}
        if node in roles.structure.adapters or any(use.held.based for use in products):
            return {None: Source(1.0, frozen=True)}
        if node in normalised:
            use, found = normalised[node]
            gain = found.gain if found.gain and adjustable(found.gain) else None
            return {gain: Source(relative_size(roles, use))}
        if any(use.kind not in ("bias", "token") for use in uses):
            other = uses[0].operand if uses[0].kind == "gain" else None
            # The gain meets a norm's statistic. Batch norm's running one depends on no parameter.
            if other and (not other.learned or ops.norm_size(other)):
                gained_statistics.add(node)
            # Where a matrix reads a table of queries, a factor on both would count twice.
            return {use: own[use] for use in uses if use.kind != "token"}
        operands = [x for x in ops.learned(node) if x in roles.uses.active and x.order < node.order]
        # A loop's running sum that starts from zeros has no size of its own.
        operands = [x for x in operands if x.op != "carry" or x.inputs[0].constant != 0]
        if scaled := ops.constant_factor(node):
            return _joined([known[scaled[0]]], scaled[1]) if scaled[0] in known else None
        if node.op in ops.DOTS or node.op in ("mul", "div"):
            return known.get(operands[0]) if len(operands) == 1 else multiplied(node, operands)
        shifted = node.op in ops.SUMS and any(x.constant for x in node.inputs)
        if node.op not in _PROPORTIONAL or shifted or node in roles.structure.residuals:
            return None
        if pretrained := [x for x in operands if is_pretrained(known.get(x, {}))]:
            return known[pretrained[0]]
        if not all(x in known for x in operands):
            return None
        return _joined([own, *(known[x] for x in operands)])

    for node in roles.structure.nodes:
        takes = node.learned and node in roles.uses.active
        has_input = roles.uses.by_node(node) or not roles.uses.active.isdisjoint(ops.learned(node))
        if takes and has_input and (found := of(node)):
            known[node] = dict(found)
            # Of a fused weight, only some features may reach this node.
            for use, source in found.items():
                if use in roles.outputs and (views := roles.outputs[use].views.get(node)):
                    selections = frozenset(view.selection for view in views)
                    known[node][use] = source._replace(selections=selections)
    return known
