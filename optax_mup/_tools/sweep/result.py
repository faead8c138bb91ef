"""The result of a sweep: each size's best rate, a table, a plot and a verdict."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from optax_mup._recipe import transfer
from optax_mup._tables import table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The arguments of `build`: a width, and perhaps a depth.
Size = tuple[int, ...]
Status = Literal["steady", "drifts", "edge", "inconclusive"]

_AXES = ("width", "depth")
# Without muP the best rate goes as 1 / width. It may move by the root of that, within these
# limits: the least is half the space between the default rates, and the most is all of it.
_LEAST_DRIFT, _MOST_DRIFT = math.sqrt(2), 2.0


class Optimum(NamedTuple):
    learning_rate: float
    loss: float
    # Whether it is the vertex of a parabola. Otherwise it is just the best run.
    fitted: bool


def fit_optimum(rates: Sequence[float], losses: Sequence[float]) -> Optimum:
    """The vertex of the parabola, in the log of the rate, through the best run and its neighbours.

    Loss rises far faster above the optimum than below it, so a fit to all the runs would be biased.
    """
    best = int(np.argmin(losses))
    near = slice(best - 1, best + 2)
    if not (0 < best < len(rates) - 1 and np.isfinite(losses[near]).all()):
        return Optimum(rates[best] if losses[best] < math.inf else math.nan, losses[best], False)
    parabola = np.polyfit(np.log(rates[near]), losses[near], 2)
    vertex = -parabola[1] / (2 * parabola[0])
    return Optimum(math.exp(vertex), float(np.polyval(parabola, vertex)), True)


def label(size: Size) -> str:
    return ", ".join(f"{axis} {value}" for axis, value in zip(_AXES, size, strict=False))


class Sweep:
    """`arguments` are those that `prepare` was given, or None if a user's function trained."""

    def __init__(
        self,
        learning_rates: Sequence[float],
        losses: Mapping[Size, list[float]],
        measure: str,
        arguments: dict[str, Any] | None,
    ) -> None:
        self.learning_rates, self._measure = list(learning_rates), measure
        self._losses, self._arguments = dict(losses), arguments
        self._optima = {size: fit_optimum(learning_rates, own) for size, own in losses.items()}
        # Keyed as a coordinate check's cache is: by the width, or by the width and the depth.
        keys: list[Any] = [size[0] if len(size) == 1 else size for size in losses]
        self.losses = dict(zip(keys, self._losses.values(), strict=True))
        self.optima = dict(zip(keys, self._optima.values(), strict=True))
        # The widest model is most like the large one.
        self.learning_rate = self._optima[max(losses)].learning_rate
        findings = self._unusable() or [*self._drifts(), *self._edges()] or [self._steady()]
        self.status: Status = findings[0][0]
        self.verdict = " ".join(text for _, text in findings)

    def _unusable(self) -> list[tuple[Status, str]]:
        for size, own in self._losses.items():
            if min(own) == math.inf:
                text = "Try lower rates, and look for NaNs in the batches."
                return [("inconclusive", f"Every run diverged at {label(size)}. {text}")]
            if len(own) > 1 and min(own) == max(own):
                text = "Check that the loss depends on parameters that are not frozen."
                return [("inconclusive", f"Every rate gave one loss at {label(size)}. {text}")]
        return []

    def _drifts(self) -> list[tuple[Status, str]]:
        first, found = min(self._losses), []
        for i, axis in enumerate(_AXES[: len(first)]):
            sizes = [size for size in self._losses if size == first or size[i] != first[i]]
            rates = {size[i]: self._optima[size].learning_rate for size in sizes}
            limit = np.clip(math.sqrt(max(rates) / min(rates)), _LEAST_DRIFT, _MOST_DRIFT)
            low, high = min(rates, key=rates.__getitem__), max(rates, key=rates.__getitem__)
            if rates[high] > limit * rates[low]:
                ends = " to ".join(f"{rates[x]:.3g} at {axis} {x}" for x in sorted((low, high)))
                text = f"The best rate drifts, from {ends}, so it may not carry over. "
                text += "Check the model with `mup.coord_check`, or try larger sizes or more seeds."
                found.append(("drifts", text))
        return found

    def _edges(self) -> list[tuple[Status, str]]:
        rates, found = self.learning_rates, []
        for name, rate, factor in (("lowest", rates[0], 0.5), ("highest", rates[-1], 2)):
            if sizes := [size for size, x in self._optima.items() if x.learning_rate == rate]:
                text = f"The best rate is the {name} tried, at {' and '.join(map(label, sizes))}."
                found.append(("edge", f"{text} Add {rate * factor:g} to the rates."))
        return found

    def _steady(self) -> tuple[Status, str]:
        best = f"{self.learning_rate:.3g} at {label(max(self._losses))}"
        if len(self._losses) == 1:
            return "inconclusive", f"The best rate is {best}. Add a size to see if it carries over."
        rates = [x.learning_rate for x in self._optima.values()]
        spread = max(rates) / min(rates)
        return "steady", f"The best rate is steady, within a factor of {spread:.2f}. It is {best}."

    def transfer(
        self, *, steps: int | None = None, batch_size: Sequence[int] = (1, 1)
    ) -> dict[str, Any]:
        """The arguments of `prepare` for a large run of `steps`, by `mup.transfer`."""
        if self._arguments is None:
            raise ValueError(
                "`transfer` knows only the recipe, and these runs were made by `train`. Use this "
                "result's `learning_rate`."
            )
        if self._unusable():
            raise ValueError(f"There is no rate to carry over. {self.verdict}")
        if self.status in ("drifts", "edge"):
            warnings.warn(self.verdict, stacklevel=2)
        small = self._arguments["steps"]
        lengths = (small, small if steps is None else steps)
        decay, tokens = map(self._arguments.get, ("weight_decay", "batch_tokens"))
        decay = None if callable(decay) else decay
        new = transfer(self.learning_rate, steps=lengths, batch_size=batch_size, weight_decay=decay)
        if tokens:
            new["batch_tokens"] = tokens * batch_size[1] // batch_size[0]
        return self._arguments | new

    def __repr__(self) -> str:
        def row(size: Size) -> list[str]:
            rate, _, fitted = self._optima[size]
            losses = ["diverged" if x == math.inf else f"{x:#.5g}" for x in self._losses[size]]
            best = "-" if math.isnan(rate) else f"{rate:.3g}{'' if fitted else '*'}"
            return [*map(str, size), *losses, best]

        rates = [f"{rate:g}" for rate in self.learning_rates]
        header = [*_AXES[: len(min(self._losses))], *rates, "best rate"]
        lines = [f"{self._measure} by learning rate", table(header, list(map(row, self._losses)))]
        if any(not x.fitted and x.loss < math.inf for x in self._optima.values()):
            lines.append("* Not fitted: the best run is at an edge, or beside a diverged one.")
        return "\n".join([*lines, self.verdict])

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, axes: "Axes | None" = None
    ) -> Any:
        """A Matplotlib figure, which is also saved if `path` is given. It may draw on `axes`."""
        from matplotlib import colormaps

        from optax_mup._tools.picture import Picture

        axes = axes or Picture(figsize=(6, 4), layout="constrained").add_subplot()
        rates = self.learning_rates
        for size, shade in zip(self._losses, np.linspace(0.8, 0, len(self._losses)), strict=True):
            colour, (rate, loss, fitted) = colormaps["viridis"](shade), self._optima[size]
            axes.plot(rates, self._losses[size], ".-", color=colour, label=label(size))
            fill = colour if fitted else "none"
            axes.plot(rate, loss, "*", color=colour, markersize=14, mfc=fill)
        # The limits are set first, since a logarithmic axis fails if every run diverged.
        axes.set_xlim(rates[0] / 1.2, rates[-1] * 1.2)
        axes.set(xlabel="learning rate (a star marks the best)", ylabel=self._measure, xscale="log")
        axes.set_xticks(rates, [f"{rate:.3g}" for rate in rates], fontsize="small")
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.legend(fontsize="small")
        figure: Any = axes.figure
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure
