"""Follows each query and key back to a norm, to find the parameters that bound the logits.

The other passes make a best guess. This is a proof, so it gives up at whatever it does not know.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from optax_mup._spec.heads import Heads, Run, Runs, Side, Window
from optax_mup._spec.trace import ops, views
from optax_mup._spec.trace.attention import Attention
from optax_mup._spec.trace.graph import Graph, Loop, Node, ancestors
from optax_mup._spec.trace.norms import Norm, find_norm, scaled
from optax_mup._spec.trace.roles import Roles
from optax_mup._spec.trace.rotary import find_rotation
from optax_mup._spec.trace.views import Digit, Digits, View

# The moves after which a view still says where each entry is.
_MOVES = ops.MOVES - {"rev", "collected", "pad", "tile", "all_gather"}
# More pairs of heads than this come from a parameter that differs by position.
_MOST_HEADS = 2**12


class _Unproved(Exception):
    """Its text completes "no ceiling can be proved, since …"."""


class _Part(NamedTuple):
    """A parameter on its way to the attention, as `multiplier × (entry + offset)`."""

    path: str
    view: View
    multiplier: float = 1.0
    offset: float = 0.0
    # The digits that have left the view: those that a loop steps through, and the summed ones.
    layers: Mapping[Loop, Digits] = MappingProxyType({})
    inputs: Digits = ()


class _Form(NamedTuple):
    """An activation, in the terms of `_spec/heads.py`."""

    rms: float
    # The number of entries that the norm sums over, and until a matrix comes, where they are.
    entries: int
    normed: View | None
    parts: dict[str, _Part]
    # Where the entries are that a rotation has mixed.
    mixed: View | None = None

    def mapped(self, move: Callable[[View], View]) -> "_Form":
        return self._replace(
            normed=self.normed and move(self.normed),
            mixed=self.mixed and move(self.mixed),
            parts={name: x._replace(view=move(x.view)) for name, x in self.parts.items()},
        )

    def times(self, factor: float) -> "_Form":
        outer = ("matrix", "bias") if "matrix" in self.parts else ("shift",)
        parts = {
            name: x._replace(multiplier=x.multiplier * factor) if name in outer else x
            for name, x in self.parts.items()
        }
        rms = self.rms if "matrix" in parts else self.rms * abs(factor)
        return self._replace(rms=rms, parts=parts)


def _marked(shape: tuple[int, ...], axes: Iterable[int]) -> View:
    """A view that follows only these axes of an activation."""
    axes = set(axes)
    return views.whole(shape).arranged([a if a in axes else None for a in range(len(shape))], shape)


def _digits(view: View, dims: Iterable[int]) -> Digits:
    return tuple(digit for dim in dims for digit in view.dims[dim])


def _distinct(view: View) -> int:
    return math.prod(x.size for x in _digits(view, range(len(view.dims))) if x.axes)


def _is_move(node: Node) -> bool:
    if node.op in ("gather", "dynamic_slice"):
        return all(x.constant is not None for x in node.inputs[1:])
    return node.op in _MOVES


class _Reader:
    def __init__(self, graph: Graph, loops: Iterable[Loop]) -> None:
        self._paths, self._loops = {node: path for path, node in graph.params.items()}, list(loops)

    def _is_parameter(self, node: Node) -> bool:
        return self._part(node) is not None

    def _moved(self, part: _Part, node: Node) -> _Part:
        view = views.moved(part.view, node, 0)
        if loops := [loop for loop in self._loops if node in loop.scanned]:
            return part._replace(view=view, layers={**part.layers, loops[0]: part.view.dims[0]})
        if _distinct(view) != _distinct(part.view) and view.selection == part.view.selection:
            raise _Unproved(f"`{node.op}` keeps entries of {part.path!r} that cannot be followed")
        return part._replace(view=view)

    def _part(self, node: Node) -> _Part | None:
        """The parameter that this is, if it has only been moved, scaled or shifted."""
        if node in self._paths:
            return _Part(self._paths[node], views.whole(node.shape))
        shifts = [x.constant for x in node.inputs if x.constant is not None]
        adds, factor = node.op == "add" and len(shifts) == 1, scaled(node)
        if not (node.learned and (_is_move(node) or adds or factor)):
            return None
        source = next(x for x in node.inputs if x.learned)
        if not (part := self._part(source)):
            return None
        return self._moved(part, node)._replace(
            multiplier=part.multiplier * (factor[1] if factor else 1),
            offset=part.offset + (shifts[0] / part.multiplier if adds else 0),
        )

    def _with(self, form: _Form, name: str, source: Node | None, node: Node) -> _Form:
        """`form` with a parameter that the entrywise `node` applies to it."""
        if not (part := source and self._part(source)):
            return form
        later = {"gain": ("gain", "shift", "matrix"), "shift": ("shift",), "bias": ("bias",)}[name]
        if form.mixed or not form.parts.keys().isdisjoint(later):
            raise _Unproved(f"{part.path!r} acts after its matrix or its norm is complete")
        part = part._replace(view=views.moved(part.view, node, 0))
        return form._replace(parts=form.parts | {name: part})

    def _normed(self, norm: Norm, node: Node) -> _Form:
        count = math.prod(node.shape[axis] for axis in norm.axes)
        form = _Form(norm.rms, count, _marked(node.shape, norm.axes), {})
        return self._with(self._with(form, "gain", norm.gain, node), "shift", norm.shift, node)

    def _product(self, node: Node, side: int, matrix: _Part) -> _Form:
        form, summed = self.form(node.inputs[1 - side]), ops.dot_axes(node, 1 - side)[0]
        if not form.normed or form.mixed:
            raise _Unproved(f"the input of {matrix.path!r} does not come straight from a norm")
        form = _summed(form, summed, strict=True)
        parts = {n: x._replace(inputs=_digits(x.view, summed)) for n, x in form.parts.items()}
        form = form._replace(normed=None, parts=parts)
        form = form.mapped(lambda view: views.moved(view, node, 1 - side))
        inputs = _digits(matrix.view, ops.dot_axes(node, side)[0])
        matrix = matrix._replace(view=views.moved(matrix.view, node, side), inputs=inputs)
        return form._replace(parts=form.parts | {"matrix": matrix})

    def form(self, node: Node) -> _Form:
        if _is_move(node):
            form = self.form(node.inputs[0])
            new = form.mapped(lambda view: views.moved(view, node, 0))
            if form.normed and new.normed and _distinct(new.normed) > _distinct(form.normed):
                raise _Unproved("its norm is taken over one device's part")
            return new._replace(parts={n: self._moved(x, node) for n, x in form.parts.items()})
        if factor := scaled(node):
            return self.form(factor[0]).times(factor[1])
        if norm := find_norm(node, self._is_parameter):
            return self._normed(norm, node)
        for side, x in enumerate(node.inputs if node.op in ("add", "mul", "dot_general") else ()):
            if not (part := self._part(x)):
                continue
            if node.op == "dot_general":
                return self._product(node, side, part)
            form = self.form(node.inputs[1 - side]).mapped(lambda v: views.moved(v, node, 0))
            added = "bias" if "matrix" in form.parts else "shift"
            return self._with(form, added if node.op == "add" else "gain", x, node)
        if rotation := find_rotation(node):
            form = self.form(rotation.source).times(rotation.stretch)
            if form.mixed:
                raise _Unproved("it is rotated or masked twice")
            shape = rotation.source.shape
            order = [*rotation.kept, *(a for a in range(len(shape)) if a not in rotation.kept)]
            form = form.mapped(lambda view: view.arranged(order, tuple(shape[a] for a in order)))
            form = form.mapped(lambda view: views.reshaped(view, node.shape))
            return form._replace(
                mixed=_marked(node.shape, range(len(rotation.kept), len(node.shape)))
            )
        raise _Unproved(f"it comes from `{node.op}`, and not from a norm and at most one matrix")


def _summed(form: _Form, dims: list[int], strict: bool) -> _Form:
    """`form`, with the count of entries whose squares bound those of one vector along `dims`."""
    assert form.normed
    others = [dim for dim in range(len(form.normed.dims)) if dim not in dims]
    # A norm over all heads bounds each. One over positions does too, but far too loosely to use.
    beside = [dim for dim in others if form.normed.axes([dim])]
    gain = form.parts.get("gain")
    if beside and (strict or not gain or not all(gain.view.axes([dim]) for dim in beside)):
        raise _Unproved("its norm is taken over several positions")
    groups = math.prod(x.size for x in _digits(form.normed, dims) if not x.axes)
    return form._replace(entries=form.entries * groups)


def _runs(digits: Digits, path: str) -> Runs:
    if any(x.axes and not (x.stride and len(x.axes) == 1) for x in digits):
        raise _Unproved(f"the entries of {path!r} are rearranged in a way that cannot be followed")
    runs = tuple(Run(x.axes[0] if x.axes else 0, x.size, x.stride) for x in digits)
    return runs if any(run.stride for run in runs) else ()


def _head_numbers(view: View, dims: list[int], dim: int | None, size: int) -> np.ndarray:
    """What each position along `dim` adds to the head's number, which counts along `dims`."""
    if dim is None or not view.axes([dim]):
        return np.zeros(size, int)
    later = math.prod(x.size for x in _digits(view, dims[dims.index(dim) + 1 :]) if x.axes)
    own = [x.size if x.axes else 1 for x in view.dims[dim]]
    numbers = later * np.arange(math.prod(own)).reshape(own)
    return np.broadcast_to(numbers, [x.size for x in view.dims[dim]]).ravel()


def _pairs(dot: Node, parts: list[tuple[int, _Part]]) -> np.ndarray:
    """For each set of logits, the head that it uses of each part. A part comes with its side."""
    axes = [ops.dot_axes(dot, side) for side in (0, 1)]
    # For each axis of the logits, the two operands' axes that lie along it.
    along = [*zip(axes[0][1], axes[1][1], strict=True)]
    along += [(dim, None) for dim in axes[0][2]] + [(None, dim) for dim in axes[1][2]]
    pairs = np.zeros((1, len(parts)), int)
    for dims, size in zip(along, dot.shape, strict=True) if parts else ():
        each = [_head_numbers(x.view, axes[i][1] + axes[i][2], dims[i], size) for i, x in parts]
        steps = np.unique(np.stack(each, 1), axis=0)
        if len(pairs) * len(steps) > _MOST_HEADS:
            raise _Unproved("its parameters differ from position to position")
        pairs = (pairs[:, None] + steps).reshape(-1, len(parts))
    return pairs


def _side(
    graph: Graph, dot: Node, side: int, form: _Form, loops: list[Loop], heads: np.ndarray
) -> Side:
    """`heads` has a column for each of the form's parts."""
    summed, batch, free = ops.dot_axes(dot, side)
    if form.mixed and form.mixed.axes(batch + free):
        raise _Unproved("its features are mixed between heads or positions")
    if "matrix" in form.parts and form.parts["matrix"].view.is_repeated(summed):
        raise _Unproved("its logits are sums over positions")
    form = _summed(form, summed, strict=False) if form.normed else form
    windows = {}
    for name, part in form.parts.items():
        steps = (part.layers.get(x, (Digit((), int(x.length)),)) for x in loops)
        own = tuple(x for x in _digits(part.view, batch + free) if x.axes)
        dims = (tuple(itertools.chain(*steps)), own, part.inputs, _digits(part.view, summed))
        runs = tuple(_runs(digits, part.path) for digits in dims)
        window = Window(part.path, part.view.starts, runs, part.multiplier, part.offset)
        if not window.fits(graph.params[part.path].shape):
            raise _Unproved(f"the entries of {part.path!r} cannot be followed")
        windows[name] = window
    varying = [column for column in heads.T if column.any()]
    if any((column != varying[0]).any() for column in varying):
        raise _Unproved("its parameters are not cut into the same heads")
    own_heads = varying[0] if varying else np.zeros(len(heads), int)
    found = Side(form.entries, form.rms, tuple(own_heads.tolist()), **windows)
    if varying and any(window.shape[1] == 1 for window in found.outer):
        raise _Unproved("a parameter that is added to it differs by position or by head")
    return found


def _multiplier(dot: Node, way: frozenset[Node], scores: set[Node]) -> float:
    """The largest product of constants between `dot` and a softmax. `scores` are all logits."""
    ends = [x for x in way if any(user.op in ops.SQUASHES for user in x.users)]
    found = {dot: 1.0}
    for node in sorted(ancestors(ends, way.__contains__) - {dot}, key=lambda x: x.order):
        if node.op in ops.SUMS and sum(x in scores for x in node.inputs) > 1:
            raise _Unproved("its logits are a sum of several products")
        if not (factor := scaled(node)) and node.op in ops.DOTS | {"mul", "div"}:
            raise _Unproved("its logits are multiplied by more than a constant")
        found[node] = max(found.get(x, 0) for x in node.inputs) * abs(factor[1] if factor else 1)
    return max(map(found.__getitem__, ends))


def _proved(graph: Graph, dot: Node, attention: Attention, scores: set[Node]) -> Heads:
    if dot.op != "dot_general":
        raise _Unproved("its logits are no product of matrices")
    multiplier = _multiplier(dot, attention.way, scores)
    reader, forms = _Reader(graph, dot.loops), []
    order = (0, 1) if dot.inputs[0] is attention.query else (1, 0)
    for side, name in zip(order, ("query", "key"), strict=True):
        try:
            forms.append(reader.form(dot.inputs[side]))
        except _Unproved as error:
            raise _Unproved(f"its {name} has no bound: {error}") from None
    parts = [(i, x) for i, form in zip(order, forms, strict=True) for x in form.parts.values()]
    loops = [loop for loop in dot.loops if any(loop in x.layers for _, x in parts)]
    columns = np.split(_pairs(dot, parts), [len(forms[0].parts)], axis=1)
    each = zip(order, forms, columns, strict=True)
    sides = tuple(_side(graph, dot, side, form, loops, own) for side, form, own in each)
    rotary = any(form.mixed for form in forms)
    return Heads("", sides, "", attention.head_size, multiplier, rotary)


def _name(roles: Roles, query: Node) -> str:
    """The path of the last matrix before the query."""
    before = ancestors([query], lambda node: node.learned and node not in roles.structure.products)
    ends = [query, *(x for node in before for x in node.inputs)]
    uses = [use for node in ends for use in roles.uses.by_node(node, "product")]
    return max(uses, key=lambda use: use.node.order).path if uses else "attention"


def find_heads(roles: Roles) -> tuple[Heads, ...]:
    """Every attention of the model. One that is applied twice in the same way comes once."""
    found = []
    for dot, attention in roles.structure.attentions.items():
        try:
            heads = _proved(roles.graph, dot, attention, roles.structure.scores)
        except _Unproved as error:
            heads = Heads("", unproved=str(error))
        found.append(heads._replace(name=_name(roles, attention.query)))
    for node in roles.structure.nodes:
        if ops.may_hide_attention(node) and node.result == 0:
            why = f"the kernel `{node.op}` cannot be read. Trace the model with plain attention"
            found.append(Heads(_name(roles, ops.learned(node)[0]), unproved=why))
    return tuple(dict.fromkeys(found))
