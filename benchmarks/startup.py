"""Times an eager `init` plus the compilation of `update`, for SSO and for `optax.contrib.muon`.

Each time is taken in a new process, so that nothing is cached.
"""

import argparse
import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

import optax_mup as mup
from optax_mup._tables import table


def _convolutions(*channels: int) -> list[tuple[int, ...]]:
    return [(3, 3, *pair) for pair in itertools.pairwise(channels)]


TREES = {
    "60-leaves": [(64, 64)] * 60,
    "8-convolutions": _convolutions(3, 16, 16, 32, 32, 64, 64, 128, 128),
    "8-wide-convolutions": _convolutions(3, 64, 64, 128, 128, 256, 256, 512, 512),
    "1000-leaves": [(64, 64)] * 1000,
    "20-shapes": [(64 + 24 * i, 88 + 24 * i) for i in range(20)],
}


def _axes(params: Any) -> Any:
    return jax.tree.map(lambda x: MuonDimensionNumbers(tuple(range(x.ndim - 1)), -1), params)


def seconds(tree: str, ours: bool) -> float:
    rng = np.random.default_rng(0)
    params = {
        f"{'Conv' if len(shape) > 2 else 'Dense'}_{i}": {
            "kernel": jax.device_put(rng.standard_normal(shape, np.float32))
        }
        for i, shape in enumerate(TREES[tree])
    }
    tx = mup.sso(0.02) if ours else optax.contrib.muon(0.02, muon_weight_dimension_numbers=_axes)
    start = time.perf_counter()
    state = jax.block_until_ready(tx.init(params))
    jax.jit(tx.update).lower(params, state, params).compile()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=list(TREES))
    parser.add_argument("--repeats", type=int, default=3, help="of which the median is shown")
    given, rows = parser.parse_args(), []
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh:
        for tree in given.trees:
            sides = [False, True] * given.repeats
            times = list(fresh.map(seconds, [tree] * len(sides), sides))
            theirs, ours = np.median(times[::2]), np.median(times[1::2])
            rows.append([tree, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.1f}"])
    print(table(["tree", "optax muon s", "sso s", "sso / optax"], rows))


if __name__ == "__main__":
    main()
