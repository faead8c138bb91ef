"""Times an eager `init` plus the compilation of `update`, and notes the peak memory.

Each time is taken in a new process, so that nothing is cached.
"""

import argparse
import itertools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import optax
import speed
from optax.contrib import MuonDimensionNumbers

import optax_mup as mup
from optax_mup._tables import table


def _convolutions(*channels: int) -> list[tuple[int, ...]]:
    return [(3, 3, *pair) for pair in itertools.pairwise(channels)]


TREES = {
    "60-leaves": [(64, 64)] * 60,
    "8-convolutions": _convolutions(3, 16, 16, 32, 32, 64, 64, 128, 128),
    "8-wide-convolutions": _convolutions(3, 64, 64, 128, 128, 256, 256, 512, 512),
    "20-shapes": [(64 + 24 * i, 88 + 24 * i) for i in range(20)],
    "300-leaves": [(64, 64)] * 300,
    "3000-leaves": [(64, 64)] * 3000,
}


def _axes(params: Any) -> Any:
    return jax.tree.map(lambda x: MuonDimensionNumbers(tuple(range(x.ndim - 1)), -1), params)


OPTIMIZERS = {
    "optax-muon": lambda: speed.in_bfloat16(0.02, muon_weight_dimension_numbers=_axes),
    "optax-adamw": lambda: optax.adamw(0.02),
    "recipe": lambda: mup.recipe(1000),
    "sso": lambda: mup.sso(0.02),
}


def cost(tree: str, optimizer: str) -> tuple[float, float]:
    """Seconds, and the process's peak in GB, as Linux counts it."""
    rng = np.random.default_rng(0)
    params = {
        f"{'Conv' if len(shape) > 2 else 'Dense'}_{i}": {
            "kernel": jax.device_put(rng.standard_normal(shape, np.float32))
        }
        for i, shape in enumerate(TREES[tree])
    }
    tx = OPTIMIZERS[optimizer]()
    start = time.perf_counter()
    state = jax.block_until_ready(tx.init(params))
    jax.jit(tx.update).lower(params, state, params).compile()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=list(TREES)[:4])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--repeats", type=int, default=3, help="of which the median is shown")
    given, rows = parser.parse_args(), []
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh:
        for tree in given.trees:
            names = given.optimizers * given.repeats
            found = np.reshape(
                list(fresh.map(cost, [tree] * len(names), names)), (given.repeats, -1, 2)
            )
            rows.append([tree, *(f"{s:.1f} s, {gb:.2f} GB" for s, gb in np.median(found, 0))])
    print(table(["tree", *given.optimizers], rows))


if __name__ == "__main__":
    main()
