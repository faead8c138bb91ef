"""Checks every route's accuracy on the device at hand, and times each optimizer beside Optax's.

It needs only JAX, Optax and NumPy, and no installation or network. Its report is Markdown, which it
rewrites after every result. It fails if a check does, or if time ran out before all had run.
"""

import argparse
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

START = time.monotonic()
sys.path.insert(0, str(Path(__file__).parents[1]))

import accuracy  # noqa: E402
import jax  # noqa: E402
import optax  # noqa: E402
import speed  # noqa: E402

import optax_mup as mup  # noqa: E402

# No part starts later than this before the end, since one can take as long to compile.
_LONGEST_PART_SECONDS = 75


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


class Report:
    def __init__(self, width: int, layers: int) -> None:
        self.width, self.layers = width, layers
        self.results: dict[str, dict[str, accuracy.Result]] = {}
        self.timings: list[speed.Timing] = []
        self.troubles: list[str] = []

    def check(self, check: Callable[[str], Iterable[accuracy.Result]], route: str) -> None:
        for result in check(route):
            self.results.setdefault(result.what, {})[route] = result
            print(f"  {result.what} {result.worst:.4g}, limit {result.limit:g}")
            if not result.passed:
                self.troubles.append(f"Past its limit: {result.what}, in {route}")

    def time(self, name: str, steps: int) -> None:
        for timing in speed.timings([name], speed.model(self.width, self.layers, True), steps):
            self.timings.append(timing)
            print(f"  {timing.name} {1e3 * timing.seconds.mean():.1f} ms")

    def __str__(self) -> str:
        def cells(own: dict[str, accuracy.Result]) -> list[str]:
            worst = (f"{own[r].worst:.5g}" if r in own else "not run" for r in accuracy.ROUTES)
            return [*worst, f"{next(iter(own.values())).limit:g}"]

        checked = ([what, *cells(own)] for what, own in self.results.items())
        parts = [
            f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, Optax {optax.__version__}, "
            f"optax-mup {mup.__version__}, {time.monotonic() - START:.0f} s",
            _markdown(["worst case", *accuracy.ROUTES, "limit"], checked),
            f"An update and its application, {self.layers} scanned layers at width {self.width}:",
            _markdown(speed.HEADER, speed.rows(self.timings)),
            "\n".join(f"- {trouble}" for trouble in self.troubles),
        ]
        return "\n\n".join(parts).strip() + "\n"


def _parts(report: Report, steps: int) -> dict[str, Callable[[], Any]]:
    """The most telling first, in case time runs out."""
    timed = [
        (f"time of {name}", functools.partial(report.time, name, steps))
        for name in speed.optimizers(speed.model(128, 2, True))
    ]
    checked = [
        (f"{check.__name__} in {route}", functools.partial(report.check, check, route))
        for check in accuracy.CHECKS
        for route in accuracy.ROUTES
    ]
    return dict(timed[:3] + checked + timed[3:])


def main() -> None:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256 if on_cpu else 2048)
    parser.add_argument("--layers", type=int, default=2 if on_cpu else 4)
    parser.add_argument("--minutes", type=float, default=8, help="the most that it may take")
    parser.add_argument("--out", type=Path, default=Path("runs/card.md"))
    given = parser.parse_args()
    if min(given.width, given.layers) < 1:
        parser.error("--width and --layers must be at least 1")
    given.out.parent.mkdir(parents=True, exist_ok=True)
    report = Report(given.width, given.layers)
    for name, part in _parts(report, 12 if on_cpu else 60).items():
        if time.monotonic() - START > 60 * given.minutes - _LONGEST_PART_SECONDS:
            report.troubles.append(f"No time was left for {name}. Raise --minutes.")
        else:
            print(f"{time.monotonic() - START:3.0f} s  {name}", flush=True)
            try:
                part()
            except jax.errors.JaxRuntimeError as error:
                # One part that the device cannot run should not cost the others their turn.
                traceback.print_exc()
                report.troubles.append(f"The device failed at {name}: {str(error)[:200]!r}")
        given.out.write_text(str(report), encoding="utf-8")
    print(f"\n{report}")
    sys.exit(bool(report.troubles))


if __name__ == "__main__":
    main()
