"""The picture of a run: its loss, and each parameter's norm against its bound."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optax_mup._lab import storage

_LAYER_STYLES = ("-", "--", "-.", ":")


def is_hidden(path: str) -> bool:
    return path.startswith("blocks/") and path.endswith("/kernel")


def _plot_loss(axes: Axes, records: Sequence[dict[str, Any]]) -> None:
    for key, label, style in (("loss", "training", "-"), ("validation_loss", "validation", "o")):
        held = [record for record in records if key in record]
        axes.plot([r["step"] for r in held], [r[key] for r in held], style, label=label)
    axes.set(title="Loss", xlabel="step", ylabel="nats per token")
    axes.legend()


def _plot_norms(
    axes: Axes, records: Sequence[dict[str, Any]], paths: Sequence[str], title: str
) -> None:
    """One colour for each kind of parameter, and one dash pattern for each layer."""
    steps, colours = [record["step"] for record in records], {}
    for path in paths:
        layer = re.match(r"blocks/(\d+)/", path)
        kind = path.removeprefix(layer[0] if layer else "blocks/").removesuffix("/kernel")
        label = None if kind in colours else kind
        colour = colours.setdefault(kind, f"C{len(colours)}")
        style = _LAYER_STYLES[int(layer[1]) % len(_LAYER_STYLES) if layer else 0]
        ratios = [r["norms"][path]["norm"] / r["norms"][path]["bound"] for r in records]
        axes.plot(steps, ratios, style, color=colour, label=label, linewidth=1.2)
    axes.axhline(1, color="black", linewidth=6, alpha=0.15, label="bound", zorder=0)
    axes.set(title=title, xlabel="step", ylabel="norm / bound")
    axes.set_ylim(0, 1.08 * max(axes.get_ylim()[1], 1))
    dashed = any(line.get_linestyle() != "-" for line in axes.lines)
    axes.legend(
        fontsize="small",
        ncols=3,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.16),
        title="dash pattern: layer" if dashed else None,
        title_fontsize="small",
    )


def plot_run(records: Sequence[dict[str, Any]], rule: str, path: Path) -> None:
    figure = Figure(figsize=(14, 5), layout="constrained")
    loss, hidden, others = figure.subplots(1, 3)
    paths = list(records[0]["norms"])
    matrices = list(filter(is_hidden, paths))
    _plot_loss(loss, records)
    _plot_norms(hidden, records, matrices, "Hidden matrices")
    _plot_norms(others, records, [p for p in paths if p not in matrices], "Other parameters")
    figure.suptitle(rule)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    storage.write(path, picture.getvalue())
