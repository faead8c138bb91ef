"""From a parameter's uses to its role, its axes and its pieces."""

import collections
import itertools
from typing import Any

from optax_mup._spec.reading import Reading, Role, Shape
from optax_mup._spec.trace import ops
from optax_mup._spec.trace.graph import Graph, Node, ancestors
from optax_mup._spec.trace.normalised import find_normalised
from optax_mup._spec.trace.outputs import Output, Pieces, pieces
from optax_mup._spec.trace.structure import Structure
from optax_mup._spec.trace.uses import Use, Uses

_SHIFTS = {"pad", "slice", "dynamic_slice"}


def _traced(
    role: Role, shape: Shape, ins: set[int], outs: set[int], reason: str, **rest: Any
) -> Reading:
    """Axes of length 1 leave no trace. They go to a side that is empty, or else to the input."""
    ins, outs = set(ins), set(outs)
    ones = [axis for axis, size in enumerate(shape) if size == 1 and axis not in ins | outs]
    if role in ("gain", "bias") and not ins:
        outs |= set(ones)
    else:
        outs |= set() if outs else {ones.pop()} if ones else set()
        ins |= set(ones)
    return Reading(
        shape, role, tuple(sorted(ins)), tuple(sorted(outs)), reason, traced=True, **rest
    )


def _differing(a: Use, b: Use) -> set[int]:
    """The axes along which two uses take different single slices of one parameter."""
    starts = zip(a.view.starts, b.view.starts, strict=True)
    return {axis for axis, (i, j) in enumerate(starts) if i != j} - a.view.axes()


def _is_variance(use: Use) -> bool:
    """Whether it is used as `sqrt(variance + epsilon)`."""
    return use.kind == "preset" and use.node.op in ("sqrt", "rsqrt") and 0 < use.held.offset < 0.1


class Roles:
    """Reads every parameter of a graph.

    Attributes:
      found: the readings, by path.
      unclear: for the other parameters, a guess whose reason says what stood in the way.
      opaque: those of `unclear` that enter a kernel, whose inside a jaxpr does not show.
      normalised: the products whose matrix is divided by its own norm.
      unused: those of `found` that the outputs do not depend on at all.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.uses = graph, Uses(graph)
        self.structure = Structure(graph, self.uses)
        every = [use for own in self.uses.by_path.values() for use in own if not use.inner]
        # A vector has no pieces and no stack to find.
        self.outputs = {
            use: Output(use, self.uses, self.structure)
            for use in every
            if use.kind == "product"
            or (use.kind in ("lookup", "gain", "window") and len(use.outs) > 1)
        }
        self._stacks: dict[str, set[int]] = collections.defaultdict(set)
        self._makers: dict[Use, Use] = {}
        for use, output in self.outputs.items():
            shape = graph.params[use.path].shape
            whole = {d.axes[0] for d in output.experts if d.size == shape[d.axes[0]]}
            self._stacks[use.path] |= whole
            for path, axes in output.later_experts:
                self._stacks[path] |= axes
            for later in (x for node in output.views for x in self.uses.by_node(node, "bias")):
                # The nearest weight before a bias is the one that it belongs to.
                if self._makers.setdefault(later, use).node.order < use.node.order:
                    self._makers[later] = use
        self._reached = ancestors(graph.outputs, lambda _: True)
        firsts = (own[0] for own in self.uses.by_path.values() if own)
        self._variances = {graph.params[use.path].shape for use in firsts if _is_variance(use)}
        readings, by_path = {path: self._read(path) for path in graph.params}, self.uses.by_path
        self.found = {path: reading for path, reading in readings.items() if not reading.doubt}
        self.unclear = {path: reading for path, reading in readings.items() if reading.doubt}
        self.normalised = {
            use: found
            for use in every
            if use.kind == "product"
            if (found := find_normalised(use, graph.params[use.path], self.uses))
        }
        self.opaque = [path for path in self.unclear if by_path[path][0].kind == "kernel"]
        trainable = {path: x for path, x in graph.params.items() if x.floating and x.size}
        self.unused = [path for path, node in trainable.items() if node not in self._reached]

    def _read(self, path: str) -> Reading:
        node, uses = self.graph.params[path], self.uses.by_path[path]
        shape, every = node.shape, set(range(len(node.shape)))
        if not uses or not node.size:
            reached = node in self._reached
            reason = "no gradient reaches it" if reached else "the outputs do not depend on it"
            reason = reason if node.floating else "not a floating-point array"
            return _traced("bias", shape, set(), every, reason, frozen=bool(node.size))
        use, stack = uses[0], self._stacks[path]
        ins, outs = use.ins - stack, use.outs - stack
        is_mean = use.kind == "bias" and use.held.multiplier < 0 and shape in self._variances
        if is_mean or _is_variance(use):
            return _traced("bias", shape, set(), every, "a norm's running statistic", frozen=True)
        if use.kind in ("kernel", "unknown"):
            return self._unclear(shape, uses)
        if use.kind == "product":
            return self._matrix(shape, [u for u in uses if u.ins == use.ins], ins, outs)
        if use.kind == "window" or (use.kind == "gain" and (ins := self._taps(uses))):
            return _traced("gain", shape, ins, outs, "a gain with a window, one for each channel")
        if use.kind == "preset":
            how = "is an output" if use.node in self.uses.held else f"enters `{use.node.op}`"
            return _traced("bias", shape, set(), outs, f"a set value: it {how}", preset=True)
        if use.kind == "lookup":
            tied = any(own.kind == "product" for own in uses)
            reason = "a table that is looked up" + ", and tied to a product" * tied
            traced = _traced("embedding", shape, ins, outs, reason)
        elif use.kind == "gain":
            offset = use.held.offset
            traced = _traced("gain", shape, set(), outs, "multiplies an activation", offset=offset)
        else:
            traced = self._added(shape, uses)
        direct = use.kind != "lookup" and use.node in self.structure.logits
        if direct or (use.kind != "gain" and self.structure.only_squashed(use, shape)):
            reason = "a set value: it acts on logits, or on the input of `exp` or the like"
            return traced._replace(reason=reason, preset=True)
        return traced

    def _taps(self, uses: list[Use]) -> set[int]:
        """The window of a depthwise convolution that is written as `sum(w[i] * shifted(x, i))`."""

        def is_near(node: Node) -> bool:
            return node.op in ops.MOVES | ops.JOINS | {"mul"} and not self.uses.by_node(node)

        shifts = (x.op for use in uses if use.operand for x in ancestors([use.operand], is_near))
        axes = _differing(uses[0], uses[-1]) if uses[0].outs and _SHIFTS & set(shifts) else set()
        reached = (set(self.structure.linear_from(u.node)) for u in (uses[0], uses[-1]))
        sums = set.intersection(*reached) if axes else set()
        return axes if sums and min(sums, key=lambda x: x.order).op in ops.SUMS else set()

    def _unclear(self, shape: Shape, uses: list[Use]) -> Reading:
        ops_met = ", ".join(dict.fromkeys(f"`{use.node.op}`" for use in uses))
        if uses[0].ins:
            reason = "one of its axes is reshaped into parts that a product treats differently"
        else:
            reason = f"it enters only {ops_met}, which shows no role"
        axes = list(range(len(shape)))
        if len(shape) < 2:
            guess = _traced("bias", shape, set(), set(axes), reason, preset=True)
        else:
            guess = Reading(shape, "hidden", (axes[-2],), (axes[-1],), reason, traced=True)
        return guess._replace(doubt="unknown_axes")

    def _matrix(self, shape: Shape, uses: list[Use], ins: set[int], outs: set[int]) -> Reading:
        use, structure = uses[0], self.structure
        product = "convolution" if use.node.op == "conv_general_dilated" else "product"
        adapts = use.node in structure.adapters
        if not (use.inner or adapts) and any(own.node in structure.last for own in uses):
            return _traced("head", shape, ins, outs, f"the last {product} before the output")
        followed = [self.outputs[own] for own in uses if own in self.outputs]
        if any("query" in output.places for output in followed):
            # `w[0]`, `w[1]` and `w[2]` on one input are a fused QKV, whose query has its own scale.
            for a, b in itertools.pairwise(uses):
                same = (
                    a.operand and b.operand and ops.origin(a.operand)[-1] in ops.origin(b.operand)
                )
                outs = outs | (_differing(a, b) - ins) if same else outs
        traced = _traced("hidden", shape, ins, outs, f"a {product} with an activation")
        places = collections.defaultdict(set)
        for place, selections in (item for output in followed for item in output.places.items()):
            for selection in selections:
                places[place].add(frozenset(cut for cut in selection if cut.axis in outs))
        experts = frozenset(d for output in followed for d in output.experts if d.axes[0] in outs)
        where = frozenset(map(frozenset, places.values()))
        cut = pieces(shape, traced.out_axes, where, experts, use.groups) if outs else Pieces()
        kinds = [name for name in ("query", "key", "value") if name in places]
        notes = {
            f"attention's {', '.join(kinds)}": bool(kinds),
            "one of two factors": bool(use.held.summed) or adapts,
            "a stack of experts": bool(self._stacks[use.path]),
            f"its output goes {len(cut.sizes)} ways": bool(cut.sizes) and use.groups == 1,
            f"{use.groups} groups": use.groups > 1,
        }
        reason = "; ".join([traced.reason, *(note for note, holds in notes.items() if holds)])
        return traced._replace(reason=reason, out_sizes=cut.sizes, interleave=cut.interleave)

    def _added(self, shape: Shape, uses: list[Use]) -> Reading:
        """A bias is the same at every position. A table of positions or tokens has rows."""
        use = uses[0]
        view, rows = use.view, set()
        features = own = view.axes()
        if len(own) > 1:
            features = {max(own)}
            if maker := self._makers.get(use):
                made = next(iter(self.outputs[maker].views[use.node]))
                dims = {dim: made.axes([dim]) for dim in range(len(made.dims))}
                outs = maker.outs - self._stacks[maker.path]
                features = view.axes(dim for dim in dims if dims[dim] & outs) or features
                own = own - view.axes(dim for dim in dims if dims[dim] and not dims[dim] & outs)
            rows = own - features
        # Of a table of positions, a sequence of one token takes a single row.
        cuts = {cut.axis for cut in view.selection} - view.axes()
        rows |= {axis for axis in cuts if len({u.view.starts[axis] for u in uses}) == 1}
        if use.kind == "token" and len(shape) > 1 and (rows or 1 in shape):
            return _traced("embedding", shape, rows, features, "stands in for activations")
        if rows:
            return _traced("embedding", shape, rows, features, "a table added to an activation")
        reason = "added to an activation" if use.kind == "bias" else "stands in for an activation"
        return _traced("bias", shape, set(), features, reason)
