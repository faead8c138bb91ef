"""From one layer's measurements at several sizes to its slopes, and what is wrong with them."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# By layer: "size" and "change" before training and after each step, and "sizes" and "changes" with
# the same for each seed.
Measures = dict[str, dict[str, Any]]
EMBEDDING, ATTENTION, STREAM, LOGITS = "embedding", "attention logits", "stream", "output logits"
# Ends the name of a row that follows a layer over depths.
BY_DEPTH = ", by depth"

_LOGITS_START = -0.5
# An error bar that reaches this many tolerances leaves room for a real fault, which is about 0.5.
_WIDE = 3


class Layer(NamedTuple):
    # The seeds' mean, by width or depth, and by step from 0.
    size: np.ndarray
    change: np.ndarray
    # By step. NaN where a value is 0 or not finite.
    size_slope: np.ndarray
    change_slope: np.ndarray
    # Half the width of each slope's 95% interval. NaN with one seed.
    size_error: np.ndarray
    change_error: np.ndarray


class Finding(NamedTuple):
    text: str
    # What went wrong: "infinite", "large", "small", "grows", "fades", "still", "early", "noise" or
    # "narrow".
    symptom: str
    certain: bool


def _logs(values: np.ndarray) -> np.ndarray:
    return np.log(np.where((values > 0) & (values < math.inf), values, math.nan))


def _fit(sizes: Sequence[int], runs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The means, slopes and error bars of `runs`, each of which is by seed and step."""
    x = np.log(sizes) - np.mean(np.log(sizes))
    weights, means = x / (x @ x), np.array([own.mean(0) for own in runs])
    slopes = weights @ _logs(means)
    if min(map(len, runs)) < 2:
        return means, slopes, np.full_like(slopes, math.nan)
    variances = np.array([_logs(own).var(0, ddof=1) / len(own) for own in runs])
    # Student's t at 97.5%, by the first terms of its expansion in the degrees of freedom.
    free = sum(len(own) - 1 for own in runs)
    return means, slopes, (1.96 + 2.4 / free + 3.4 / free**2) * np.sqrt(weights**2 @ variances)


def _runs(rows: Sequence[dict[str, Any]], key: str) -> list[np.ndarray]:
    return [np.array(row[f"{key}s"], float) for row in rows]


def fit(sizes: Sequence[int], rows: Sequence[dict[str, Any]]) -> Layer:
    size, change = (_fit(sizes, _runs(rows, key)) for key in ("size", "change"))
    return Layer(*(x for pair in zip(size, change, strict=True) for x in pair))


def without_factor(row: dict[str, Any]) -> dict[str, Any]:
    keys = ("sizes", "changes")
    return row | {key: (np.array(row[key]) / row.get("factor", 1)).tolist() for key in keys}


def still_small(layer: Layer, tolerance: float) -> bool:
    """Whether these are logits whose change still fades, but no faster than their start.

    Their random part is `width^-0.5` of what they learn in the end, and dominates until then.
    """
    start, change = layer.size_slope[0], layer.change_slope[-1]
    return abs(start - _LOGITS_START) <= tolerance and start - tolerance <= change < -tolerance


def _slope(sizes: Sequence[int], rows: Sequence[dict[str, Any]], key: str) -> tuple[float, float]:
    """The slope and error bar of a number that is measured once for each seed."""
    _, (slope,), (error,) = _fit(sizes, [np.array(row[key])[:, None] for row in rows])
    return slope, error


def _is_wide(rows: Sequence[dict[str, Any]]) -> bool:
    """Whether the layer's output widens with the model. Only such a layer must start level.

    Any other, such as a head, a router or a bottleneck, sums the width into a fixed number of
    outputs. Random terms cancel in that sum and learned ones do not, so it rightly starts small.
    """
    entries = [row.get("entries") for row in rows]
    return all(entries) and len(set(entries)) > 1 and rows[0].get("kind") not in (ATTENTION, LOGITS)


def _tests(
    sizes: Sequence[int], rows: Sequence[dict[str, Any]], tolerance: float, wide: bool
) -> Iterator[tuple[str, str, float, float, float]]:
    """What is tested, its symptom, its slope and error bar, and how far it is past the limit."""
    layer = fit(sizes, rows)
    start, change, end = layer.size_slope[0], layer.change_slope[-1], layer.size_slope[-1]
    yield "its size before training grows", "large", start, layer.size_error[0], start - tolerance
    if wide:
        # It may inherit a small start, as from a bottleneck, or from attention that is still even.
        inherited = np.fmin(_slope(sizes, rows, "inputs")[0], 0)
        excess = inherited - tolerance - start
        yield "its size before training fades", "small", start, layer.size_error[0], excess
    yield "its change grows", "grows", change, layer.change_error[-1], change - tolerance
    # An output that starts small, as logits do, may still fade as fast as it started.
    small = np.nan_to_num(layer.size_error[0]) + tolerance >= abs(start - _LOGITS_START)
    floor = start if small else 0
    yield "its change fades", "fades", change, layer.change_error[-1], floor - tolerance - change
    yield "its size grows", "grows", end, layer.size_error[-1], end - tolerance
    if all("reaches" in row for row in rows):
        # Queries and keys align only over many more steps than the check takes.
        slope, error = _slope(sizes, rows, "reaches")
        yield (
            "the logit of an aligned query and key grows",
            "grows",
            slope,
            error,
            slope - tolerance,
        )


def judge(
    axis: str, sizes: Sequence[int], rows: Sequence[dict[str, Any]], tolerance: float
) -> Finding | None:
    """The first certain fault of a layer, or else the first doubt."""
    layer, findings, half = fit(sizes, rows), [], len(sizes) // 2
    if not np.isfinite(layer.size).all():
        return Finding("its output is not finite", "infinite", True)
    if not layer.change.any() and all(row.get("fixed") for row in rows):
        return None
    # Attention that is still even averages its values, which makes later layers start small too.
    start = layer.size_slope[0]
    early = start < -tolerance and layer.change_slope[-1] >= max(start, _LOGITS_START) - tolerance
    tests = functools.partial(_tests, tolerance=tolerance, wide=_is_wide(rows))
    larger = list(tests(sizes[half:], rows[half:])) if len(sizes) > 2 else None
    for i, (what, symptom, slope, error, excess) in enumerate(tests(sizes, rows)):
        text = f"{what} as {axis}^{slope:+.2f}" + (f" ± {error:.2f}" if error > 0.005 else "")
        error = np.nan_to_num(error)
        if excess > 0 and symptom == "fades" and early:
            findings.append(Finding(f"{text}, which its small start may explain", "early", False))
        elif excess > error and larger and larger[i][-1] <= 0:
            findings.append(
                Finding(f"{text}, but not from {axis} {sizes[half]} on", "narrow", False)
            )
        elif excess > error:
            return Finding(text, symptom, True)
        elif excess > 0 or excess + error > (_WIDE - 1) * tolerance:
            findings.append(Finding(f"{text}, which the seeds leave open", "noise", False))
    if not layer.change[:, -1].any():
        return Finding("it did not move", "still", False)
    if math.isnan(layer.change_slope[-1]):
        return Finding(f"it changes at some {axis}s and not at others", "still", True)
    unlearned = layer.change_slope[-1] < min(_LOGITS_START + tolerance, -tolerance)
    if rows[0].get("kind") == LOGITS and unlearned and not findings:
        text = f"its change fades as {axis}^{layer.change_slope[-1]:+.2f}, as its random start does"
        return Finding(text, "early", False)
    return findings[0] if findings else None


def pooled(measures: Measures) -> Measures:
    """The RMS over all layers of each shared kind, since the layers themselves differ by depth."""
    found = {}
    for kind in (EMBEDDING, ATTENTION, STREAM, LOGITS):
        if rows := [row for row in measures.values() if row.get("kind") == kind]:
            squares = {key: np.square([row[key] for row in rows]) for key in ("sizes", "changes")}
            found[kind] = {key: np.sqrt(x.mean(0)).tolist() for key, x in squares.items()}
            found[kind] |= {"kind": kind, "source": rows[-1]["source"]}
    return found
