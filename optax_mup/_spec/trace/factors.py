"""Moves what muP asks of the model into the parameters' scales.

A scale sets a parameter's start, its step and its bound alike, and our steps ignore the size of the
gradient. So a scale has the same effect as a constant that the model puts next to that parameter.
"""

import collections
import math
from collections.abc import Mapping

from optax_mup._spec.param import DEFAULT_SCALES
from optax_mup._spec.trace import ops, views
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.outputs import Pieces
from optax_mup._spec.trace.roles import Roles
from optax_mup._spec.trace.sources import Source, find_sources
from optax_mup._spec.trace.structure import Attention, soft_cap
from optax_mup._spec.trace.uses import Use
from optax_mup._spec.traced import Factor, Traced

# The sizes at which a model's usual attention scale, and its unscaled branches, are left as they
# are. docs/results.md has the runs behind them.
BASE_HEAD_SIZE = 32
BASE_BRANCHES = 4


class Factors:
    """The factors of every parameter. `ruled` are the scales that the user's rules have set."""

    def __init__(self, roles: Roles, ruled: Mapping[str, float]) -> None:
        self._roles, self._ruled, self._sources = roles, ruled, find_sources(roles)
        self._traced = {path: x for path, x in roles.found.items() if isinstance(x, Traced)}
        # By path and piece, each factor by its name.
        self._found: dict[tuple[str, int], dict[str, float]] = collections.defaultdict(dict)
        # The factors that no parameter can hold.
        self.missed: list[str] = []
        self._cancel_constants()
        structure = roles.structure
        for attention in structure.attentions.values():
            self._scale_attention(attention)
        longest = max(structure.lengths.values(), default=0)
        for residual in structure.residuals.values():
            # A lone shortcut inside a block, such as a state-space layer's, adds no depth.
            if (length := structure.lengths[residual.stream]) > 1 or longest == 1:
                name = f"a depth of {length} residual branches"
                if not self._scale(residual.branch, BASE_BRANCHES / length, name):
                    self._miss(residual.branch, BASE_BRANCHES / length, "a residual branch")
        for use in self.last_products():
            if self._traced[use.path].role == "embedding":
                self._scale_tied(use)

    def of(self, path: str) -> tuple[Factor, ...]:
        each = [self._found.get((path, i), {}) for i in range(self._count(path))]
        names = dict.fromkeys(name for own in each for name in own)
        # Rounded, so that pieces and layers that should be alike are, whatever way led to them.
        found = ((n, tuple(float(f"{own.get(n, 1):.6g}") for own in each)) for n in names)
        return tuple((name, own) for name, own in found if set(own) != {1})

    def size(self, node: Node) -> float | None:
        """What the scales and the model's constants make of an activation that is otherwise 1."""
        sizes = [
            source.multiplier * (self._total(use.path, piece) if use else 1)
            for use, source in self._sources.get(node, {}).items()
            if not use or use.kind != "bias"
            for piece in (self._pieces(use, source) if use else [0])
        ]
        return max(sizes, default=None)

    def _setters(self, node: Node) -> set[tuple[str, int]]:
        """The pieces that set an activation's size, but for biases, which may serve several."""
        sources = self._sources.get(node, {}).items()
        setters = ((use, source) for use, source in sources if use and use.kind != "bias")
        return {(use.path, i) for use, source in setters for i in self._pieces(use, source)}

    def source(self, node: Node) -> str:
        """The path of a parameter that sets an activation's size, if there is one."""
        return next((use.path for use in self._sources.get(node, ()) if use), "")

    def after(self, use: Use) -> tuple[Node, float, list[Node]]:
        """The use's result after the constants on all of it, their product, and the way there."""
        node, multiplier, way = use.node, 1.0, [use.node]
        last, structure = node, self._roles.structure
        while len(node.users) == 1 and node not in self._roles.graph.outputs:
            (user,) = node.users
            scaled, others = ops.constant_factor(user), [x for x in user.inputs if x is not node]
            sums = user.op in ops.SUMS | ops.JOINS and user not in structure.residuals
            # Neither a target that is subtracted nor what is gathered in a loop is the same output.
            sums = sums and (user.op not in ops.SUMS or all(x.learned for x in others))
            normed = use.kind == "gain" and user.op == "mul" and use in self._sources.get(user, {})
            if not (scaled or sums or normed or user.op in ops.MOVES or soft_cap(user)):
                break
            node, multiplier = user, multiplier * (scaled[1] if scaled else 1)
            last = node if scaled or self._roles.uses.by_node(node) else last
            way.append(node)
        return last, multiplier, way

    def _count(self, path: str) -> int:
        return max(len(self._traced[path].out_sizes), 1)

    def _total(self, path: str, piece: int) -> float:
        return self._ruled.get(path) or math.prod(self._found.get((path, piece), {}).values())

    def _pieces(self, use: Use, source: Source) -> list[int]:
        if source.selections is None:
            return list(range(self._count(use.path)))
        traced, shape = self._traced[use.path], self._roles.graph.params[use.path].shape
        if all(not selection for selection in source.selections):
            return list(range(self._count(use.path)))
        mask = views.mask(shape, traced.out_axes, source.selections)
        if not traced.out_sizes:
            return [0] if mask.any() else []
        firsts = Pieces(traced.out_sizes, traced.interleave).firsts
        return [i for i, first in enumerate(firsts) if mask[first]]

    def last_products(self) -> list[Use]:
        structure, uses = self._roles.structure, self._roles.uses
        ends = (node for node in structure.nodes if node in structure.last)
        return [use for node in ends for use in uses.by_node(node, "product") if not use.inner]

    def _cancel_constants(self) -> None:
        ways = {}
        for path, traced in self._traced.items():
            for use in self._roles.uses.by_path[path]:
                tied = traced.role == "embedding" and use.kind == "product"
                if not (traced.preset or use.inner or tied):
                    ways[use] = self.after(use)
        claimed, constants = {node for *_, way in ways.values() for node in way}, {}
        for use, (_, multiplier, _) in ways.items():
            # A constant on a matrix's input counts too, unless it is on another one's output.
            before = ops.origin(use.operand) if use.kind == "product" and use.operand else []
            for node in before:
                if node.learned and node not in claimed and (scaled := ops.constant_factor(node)):
                    multiplier *= scaled[1]
            constants.setdefault(use.path, multiplier * abs(use.held.multiplier))
        for path, constant in constants.items():
            for piece in range(self._count(path)):
                self._found[path, piece][f"the model's constant {constant:.4g}"] = 1 / constant

    def _scale(self, node: Node, size: float, name: str) -> bool:
        """Scales the parameters behind an activation so that it has this size."""
        sources = self._sources.get(node, {})
        for use, source in sources.items() if None not in sources else ():
            assert use is not None
            for piece in self._pieces(use, source):
                own = self._found[use.path, piece]
                # The model's own constants are part of this factor.
                for key in [key for key in own if key.startswith("the model's") or key == name]:
                    del own[key]
                own[name] = size / source.multiplier / math.prod(own.values())
        return bool(sources) and None not in sources

    def _miss(self, node: Node, size: float, what: str) -> None:
        if (factor := size / (self.size(node) or 1)) < 0.95:
            self.missed.append(f"multiply {what} by {factor:.4g}")

    def _scale_attention(self, attention: Attention) -> None:
        query, key, _, head_size, _, multiplier = attention
        wanted = math.sqrt(BASE_HEAD_SIZE) / head_size / multiplier
        name = f"attention with heads of {head_size}"
        if self._setters(query) & self._setters(key):
            ratio = (self.size(query) or 1) / (self.size(key) or 1)
            done = self._scale(query, math.sqrt(wanted * ratio), name)
        else:
            pairs = ((query, key), (key, query))
            done = any(self._scale(a, wanted / (self.size(b) or 1), name) for a, b in pairs)
        if not done:
            self._miss(query, wanted / (self.size(key) or 1), "the attention logits")

    def _scale_tied(self, use: Use) -> None:
        assert use.operand is not None
        shape = self._roles.graph.params[use.path].shape
        width = math.prod(shape[axis] for axis in use.ins)
        table = self._total(use.path, 0) * abs(use.held.multiplier) * self.after(use)[1]
        wanted = DEFAULT_SCALES["head"] / width / table
        # Other layers that read the same norm, such as a value head, must not see the factor.
        readers = [own for node in self._roles.structure.products for own in self._readers(node)]
        before = {own: self.size(node) for own, node in readers}
        if not self._scale(use.operand, wanted, f"logits tied at width {width}"):
            self._miss(use.operand, wanted, "the tied logits")
        for own, node in readers:
            ratio = (before[own] or 1) / (self.size(node) or 1)
            for piece in range(self._count(own.path)) if ratio != 1 else ():
                self._found[own.path, piece]["an input that the tied logits share"] = ratio

    def _readers(self, node: Node) -> list[tuple[Use, Node]]:
        uses = [use for use in self._roles.uses.by_node(node, "product") if use.operand]
        untied = (use for use in uses if self._traced[use.path].role != "embedding")
        return [(use, use.operand) for use in untied if use.operand]
