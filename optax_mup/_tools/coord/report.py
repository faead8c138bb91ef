"""The result of a coordinate check: a table, and a verdict with a cause and a remedy."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from optax_mup._tables import Rows, table
from optax_mup._tools.coord import slopes
from optax_mup._tools.coord.slopes import (
    ATTENTION,
    BY_DEPTH,
    EMBEDDING,
    LOGITS,
    Finding,
    Layer,
    Measures,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INFER = "Give the layout from `mup.infer_layout` to both `mup.initialize` and the optimizer"
_BY_SYMPTOM = {
    "infinite": ("training diverged", "Lower the learning rate"),
    "still": (
        "the rate is 0 or tiny, a parameter is frozen, or a gate that starts at zero is still shut",
        "Take more steps at a higher rate, with no warm-up and nothing frozen",
    ),
    "early": ("training has not yet outgrown the random start", "Take more steps at a higher rate"),
    "noise": ("noise", "Use more seeds, larger batches or a wider range of sizes"),
    "narrow": ("the smallest models are too small", "Start from a larger size"),
}
_BY_KIND = {
    EMBEDDING: ("the model multiplies its embedding by a power of the width", "remove that factor"),
    ATTENTION: (
        "the logits are divided by the root of the head size",
        "divide them by the head size itself",
    ),
    LOGITS: (
        "the logits are tied and not divided by the width, or the head is not read as one",
        "divide tied logits by the width",
    ),
}


def _advice(finding: Finding, kind: str, by_depth: bool) -> tuple[str, str]:
    """The likely cause, and the remedy."""
    if finding.symptom in _BY_SYMPTOM:
        return _BY_SYMPTOM[finding.symptom]
    if by_depth:
        cause = "the residual branches are not scaled by 1 / layers, or are scaled twice"
        return cause, f"{_INFER}, or scale them so in the model"
    if finding.symptom not in ("fades", "small") and kind in _BY_KIND:
        cause, edit = _BY_KIND[kind]
        return cause, f"{_INFER}, or {edit}"
    if finding.symptom in ("large", "small"):
        return "the weights or a constant on them do not start at their muP size", _INFER
    cause = "a parameter has the wrong role, or the optimizer's steps are not in muP units"
    return cause, f"{_INFER}, and read `mup.describe`"


def _new_groups(rows: Sequence[Mapping[str, Any]]) -> str:
    """The likely cause of a fault in a layer that gains groups as it widens, or else ""."""
    first, last = (row.get("groups", {}) for row in (rows[0], rows[-1]))
    for path in (path for path in first if first[path] != last.get(path, first[path])):
        return (
            f"{path} goes from {first[path]} to {last[path]} groups, which its name and shape do "
            "not show, so that each group may not be sized as a matrix of its own"
        )
    return ""


def _shared(axis: str, measured: Mapping[int, Measures]) -> list[str]:
    """The layers of every size, which must be the same."""
    (first, expected), *rest = ((size, set(measures)) for size, measures in measured.items())
    for size, own in rest:
        if odd := own ^ expected:
            raise ValueError(
                f"The layer {min(odd)!r} is at only one of the {axis}s {first} and {size}. Make "
                f"`build` change nothing but the {axis}."
            )
    return list(measured[first])


class CoordCheck(Rows[Layer]):
    """`Layer`s by name, in the order in which they are computed. It prints as a table."""

    def __init__(
        self, by_width: Mapping[int, Measures], by_depth: Mapping[int, Measures], tolerance: float
    ) -> None:
        self.widths, self.depths, self._tolerance = tuple(by_width), tuple(by_depth), tolerance
        ranges = {"width": self.widths, "depth": self.depths}
        self._sweeps = {axis: sizes for axis, sizes in ranges.items() if len(sizes) > 1}
        self._rows, self._findings, self._facts, self._divided = {}, {}, {}, set()
        if len(by_width) > 1:
            self._add("width", by_width, "")
        if by_depth:
            pooled = {depth: slopes.pooled(measures) for depth, measures in by_depth.items()}
            self._add("depth", pooled, BY_DEPTH)
            if not any(name.endswith(BY_DEPTH) for name in self):
                raise ValueError(
                    "`depths` needs a model with logits or a residual stream to watch."
                )
        # What is wrong with each layer that fails, and what is open for each that is in doubt.
        self.offenders = {name: x.text for name, x in self._findings.items() if x.certain}
        self.doubts = {name: x.text for name, x in self._findings.items() if not x.certain}

    def _add(self, axis: str, measured: Mapping[int, Measures], suffix: str) -> None:
        sizes = tuple(measured)
        for name in _shared(axis, measured):
            rows = [measures[name] for measures in measured.values()]
            finding = slopes.judge(axis, sizes, rows, self._tolerance)
            # A layer that holds a muP factor for a later one shrinks with it, as it should.
            shrinks = finding or slopes.still_small(slopes.fit(sizes, rows), self._tolerance)
            if shrinks and len({row.get("factor", 1) for row in rows}) > 1:
                divided = list(map(slopes.without_factor, rows))
                second = slopes.judge(axis, sizes, divided, self._tolerance)
                if not second or (finding and second.certain < finding.certain):
                    rows, finding = divided, second
                    self._divided.add(name + suffix)
            self._rows[name + suffix], self._facts[name + suffix] = slopes.fit(sizes, rows), rows
            if finding:
                self._findings[name + suffix] = finding

    @property
    def status(self) -> Literal["passed", "failed", "inconclusive"]:
        if self.offenders:
            return "failed"
        moved = any(layer.change.any() for layer in self.values())
        return "passed" if moved and not self.doubts else "inconclusive"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def verdict(self) -> str:
        span = " and ".join(f"from {k} {x[0]} to {x[-1]}" for k, x in self._sweeps.items())
        if self.passed:
            small = [name for name, x in self.items() if slopes.still_small(x, self._tolerance)]
            if not small:
                return f"Passed: every layer's slopes are within {self._tolerance:g}, {span}."
            name, slope = small[0], self[small[0]].change_slope[-1]
            how = f"{'depth' if BY_DEPTH in name else 'width'}^{slope:+.2f}, as its start does"
            return f"Passed {span}. The change of {name} still fades as {how}."
        if not self.offenders and not any(layer.change.any() for layer in self.values()):
            return "Inconclusive: no layer changed. Check the learning rate and its warm-up."
        # A fault spreads to the layers after it, so the first is where to look.
        wrong = self.offenders or self.doubts
        name, fault = next(iter(wrong.items()))
        facts, finding = self._facts[name][0], self._findings[name]
        cause, remedy = _advice(finding, facts.get("kind", ""), BY_DEPTH in name)
        if finding.symptom not in ("infinite", "still") and (own := _new_groups(self._facts[name])):
            cause, remedy = own, _INFER
        source = f" (see {facts['source']})" if facts.get("kind") and facts["source"] else ""
        return (
            f"{self.status.capitalize()} in {len(wrong)} of {len(self)} layers, {span}. The first "
            f"is {name}: {fault}{source}. The likely cause: {cause}. {remedy}."
        )

    def __repr__(self) -> str:
        def slope(value: float, error: float) -> str:
            bar = "" if math.isnan(error) else f" ± {error:.2f}"
            return "-" if math.isnan(value) else f"{value:+.2f}{bar}"

        def row(name: str, x: Layer) -> list[str]:
            start, end = (slope(x.size_slope[i], x.size_error[i]) for i in (0, -1))
            size, moved = (f"{own[0, -1]:.3g} to {own[-1, -1]:.3g}" for own in (x.size, x.change))
            notes = {
                "FAILS": self.offenders,
                "in doubt": self.doubts,
                "over its factor": self._divided,
            }
            note = ", ".join(text for text, names in notes.items() if name in names)
            return [
                name,
                start,
                size,
                end,
                moved,
                slope(x.change_slope[-1], x.change_error[-1]),
                note,
            ]

        header = ("layer", "slope at start", "size", "slope", "change", "slope", "")
        return f"{table(header, [row(*item) for item in self.items()])}\n{self.verdict}"

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A Matplotlib figure of the sizes and changes, which is also saved if `path` is given."""
        from optax_mup._tools.coord.plot import draw

        figure = draw(self, [*self.offenders, *self.doubts], self._sweeps, self.verdict)
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure
