"""Moves what muP asks of the model into the parameters' scales.

A scale sets a parameter's start, its step and its bound alike, and our steps ignore the size of the
gradient. So a scale has the same effect as a constant that the model puts next to that parameter.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping

from optax_mup._spec.param import DEFAULT_SCALES
from optax_mup._spec.reading import Factor, FactorKind, fan
from optax_mup._spec.trace import ops, views
from optax_mup._spec.trace.attention import Attention, paired
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.linear import soft_cap
from optax_mup._spec.trace.outputs import Pieces
from optax_mup._spec.trace.roles import Roles
from optax_mup._spec.trace.sources import Source, find_sources, is_pretrained, relative_size
from optax_mup._spec.trace.uses import Use

# The sizes at which a model's usual attention scale, and its unscaled branches, are left as they
# are. docs/results.md has the runs behind them.
BASE_HEAD_SIZE = 32
BASE_BRANCHES = 4

# What a factor is for: its `kind` and its `size`.
_Cause = tuple[FactorKind, float]


def _rounded(x: float) -> float:
    return float(f"{x:.6g}")


class Factors:
    """The factors of every parameter. `ruled` are the scales that the user's rules have set."""

    def __init__(self, roles: Roles, ruled: Mapping[str, float]) -> None:
        self._roles, self._ruled, self._sources = roles, ruled, find_sources(roles)
        self._traced = roles.found
        # By path and piece, each factor by its cause.
        self._found: dict[tuple[str, int], dict[_Cause, float]] = collections.defaultdict(dict)
        # The factors that no parameter can hold.
        self.missed: list[str] = []
        self._cancel_constants()
        for use in roles.normalised:
            self._scale_normalised(use)
        structure = roles.structure
        for attention in structure.attentions.values():
            self._scale_attention(attention)
        self._scale_branches()
        for use in self.last_products():
            if self._traced[use.path].role == "embedding":
                self._scale_tied(use)

    def of(self, path: str) -> tuple[Factor, ...]:
        each = [self._found.get((path, i), {}) for i in range(self._count(path))]
        causes = dict.fromkeys(cause for own in each for cause in own)
        # Rounded, so that pieces and layers that should be alike are, whatever way led to them.
        found = (Factor(*c, tuple(_rounded(own.get(c, 1)) for own in each)) for c in causes)
        return tuple(factor for factor in found if set(factor.values) != {1})

    def size(self, node: Node) -> float | None:
        """An activation's size, relative to what it would be with no scales and no constants."""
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
            # A constant just before a sum is a mean's divisor.
            if scaled and user.users and all(x.op == "reduce_sum" for x in user.users):
                break
            if not (scaled or sums or normed or user.op in ops.MOVES or soft_cap(user)):
                break
            node, multiplier = user, multiplier * (scaled[1] if scaled else 1)
            last = node if scaled or self._roles.uses.by_node(node) else last
            way.append(node)
        return last, multiplier, way

    def _fan_in(self, use: Use) -> int:
        return fan(self._roles.graph.params[use.path].shape, use.ins)

    def _count(self, path: str) -> int:
        return max(len(self._traced[path].out_sizes), 1)

    def _total(self, path: str, piece: int) -> float:
        return self._ruled.get(path) or math.prod(self._found.get((path, piece), {}).values())

    def _pieces(self, use: Use, source: Source) -> list[int]:
        if not source.selections or not any(source.selections):
            return list(range(self._count(use.path)))
        traced, shape = self._traced[use.path], self._roles.graph.params[use.path].shape
        mask = views.mask(shape, traced.out_axes, source.selections)
        if not traced.out_sizes:
            return [0] if mask.any() else []
        firsts = Pieces(traced.out_sizes, traced.interleave).firsts
        return [i for i, first in enumerate(firsts) if mask[first]]

    def last_products(self) -> list[Use]:
        structure, uses = self._roles.structure, self._roles.uses
        ends = (node for node in structure.nodes if node in structure.last)
        return [use for node in ends for use in uses.by_node(node, "product") if not use.inner]

    def _before(self, use: Use, claimed: set[Node]) -> float:
        """The constant on a matrix's input, unless it belongs to what made that input."""
        *way, made = ops.origin(use.operand or use.node)
        free = (ops.constant_factor(x) for x in way if x.learned and x not in claimed)
        constant = math.prod(scaled[1] for scaled in free if scaled)
        fan_in = self._fan_in(use)
        by_width = any(math.isclose(constant, fan_in**-power, rel_tol=0.01) for power in (0.5, 1))
        # A mean ends in a constant of its own, and so do activations such as `hard_sigmoid`.
        normed = made.op in ("mul", "div") and any(map(ops.norm_size, made.inputs))
        plain = made.op in ("max", "tanh") or normed or made in self._roles.structure.residuals
        return constant if plain or (by_width and made.op in ops.ENTRYWISE - ops.SUMS) else 1.0

    def _cancel_constants(self) -> None:
        ways, structure, uses = {}, self._roles.structure, self._roles.uses
        for path, traced in self._traced.items():
            for use in self._roles.uses.by_path[path]:
                tied = traced.role == "embedding" and use.kind == "product"
                if not (traced.preset or use.inner or tied or use.node in structure.adapters):
                    ways[use] = self.after(use)
        claimed, constants = {node for *_, way in ways.values() for node in way}, {}
        for use, (_, multiplier, way) in ways.items():
            # A constant on q·k belongs to the factor for attention, so it is not cancelled here.
            if use.node in structure.scores or any(paired(x, uses) for x in way[-1].users):
                multiplier = 1.0
            # A large constant on a head's output gives the units of the targets.
            if self._traced[use.path].role == "head":
                multiplier = min(multiplier, 1.0)
            if use.kind == "product":
                multiplier *= self._before(use, claimed)
            constants.setdefault(use.path, multiplier * abs(use.held.multiplier))
        for path, constant in constants.items():
            for piece in range(self._count(path)):
                self._found[path, piece]["constant", _rounded(constant)] = 1 / constant

    def _scale_normalised(self, use: Use) -> None:
        """Moves a normalised matrix's constants to its gain, which also makes up for the norm."""
        found, size = self._roles.normalised[use], relative_size(self._roles, use)
        if use.path not in self._traced or use.operand is None:
            return
        for piece in range(self._count(use.path)):
            self._found[use.path, piece].clear()
        is_head = self._traced[use.path].role != "hidden"
        # A cosine classifier's input has a length of 1, and not entries of that size.
        if is_head and None in self._sources.get(use.operand, {}):
            size *= self.size(use.operand) or 1
        gain = next(iter(self._sources.get(found.node, ())), None)
        if gain:
            after = self.after(dataclasses.replace(use, node=found.node))[1]
            constant = (min(after, 1.0) if is_head else after) * self._before(use, set())
            entries = size if math.isnan(found.rms) else found.rms
            self._found[gain.path, 0] = {
                ("constant", _rounded(constant)): 1 / constant,
                ("normalised", _rounded(entries)): 1 / size,
            }
        elif not (is_head or 0.5 < size < 2 or self._roles.structure.is_normed(found.node)):
            self.missed.append(f"multiply the normalised {use.path!r} by {1 / size:.4g}")

    def _scale(self, node: Node, size: float, cause: _Cause) -> bool:
        """Scales the parameters behind an activation so that it has this size."""
        sources = self._sources.get(node, {})
        for use, source in sources.items() if None not in sources else ():
            assert use is not None
            for piece in self._pieces(use, source):
                own = self._found[use.path, piece]
                # The model's own constants are part of this factor.
                for key in [key for key in own if key[0] == "constant" or key == cause]:
                    del own[key]
                own[cause] = size / source.multiplier / math.prod(own.values())
        return bool(sources) and None not in sources

    def _miss(self, node: Node, size: float, what: str) -> None:
        factor = size / (self.size(node) or 1)
        if factor < 0.95 and not is_pretrained(self._sources.get(node, {})):
            self.missed.append(f"multiply {what} by {factor:.4g}")

    def _scale_branches(self) -> None:
        structure, uses = self._roles.structure, self._roles.uses
        longest = max(structure.lengths.values(), default=0)
        for node, residual in structure.residuals.items():
            length = structure.lengths[residual.stream]
            # A lone shortcut adds no depth if it is inside a block, or goes around the whole model.
            if not length or (
                length == 1
                and (longest > 1 or (node in structure.last and not residual.skip.learned))
            ):
                continue
            if length == math.inf:
                self.missed.append(
                    f"multiply the branches of its `while_loop` by {BASE_BRANCHES} / their number"
                )
                continue
            cause: _Cause = ("depth", length)
            size = BASE_BRANCHES / length
            if not self._scale(residual.branch, size, cause):
                self._miss(residual.branch, size, "a residual branch")
            # In `x + h @ w + b`, the bias is added only after the sum.
            for use in (own for user in node.users for own in uses.by_node(user, "bias")):
                if self._traced[use.path].role == "bias" and not self._traced[use.path].preset:
                    self._found[use.path, 0][cause] = size

    def _scale_attention(self, attention: Attention) -> None:
        """Makes the logits `q·k √32 / head size`, whatever constant the model puts on them.

        The query takes the factor, or else the key. A parameter that feeds both takes its root.
        """
        query, key, head_size = attention.query, attention.key, attention.head_size
        if any(is_pretrained(self._sources.get(x, {})) for x in (query, key)):
            return
        wanted = math.sqrt(BASE_HEAD_SIZE) / head_size / attention.multiplier
        cause: _Cause = ("attention", head_size)
        if self._setters(query) & self._setters(key):
            ratio = (self.size(query) or 1) / (self.size(key) or 1)
            done = self._scale(query, math.sqrt(wanted * ratio), cause)
        else:
            pairs = ((query, key), (key, query))
            done = any(self._scale(a, wanted / (self.size(b) or 1), cause) for a, b in pairs)
        if not done:
            self._miss(query, wanted / (self.size(key) or 1), "the attention logits")

    def _scale_tied(self, use: Use) -> None:
        assert use.operand is not None
        width = self._fan_in(use)
        table = self._total(use.path, 0) * abs(use.held.multiplier) * self.after(use)[1]
        wanted = DEFAULT_SCALES["head"] / width / table
        # Other layers that read the same norm, such as a value head, must not see the factor.
        readers = [
            (own, own.operand)
            for node in self._roles.structure.products
            for own in self._roles.uses.by_node(node, "product")
            if own.operand and self._traced[own.path].role != "embedding"
        ]
        before = {own: self.size(node) for own, node in readers}
        if not self._scale(use.operand, wanted, ("tied", width)):
            self._miss(use.operand, wanted, "the tied logits")
        for own, node in readers:
            ratio = (before[own] or 1) / (self.size(node) or 1)
            for piece in range(self._count(own.path)) if ratio != 1 else ():
                self._found[own.path, piece]["beside_tied", width] = ratio
