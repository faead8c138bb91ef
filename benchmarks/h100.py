"""Compiles each optimizer's step for H100s, with no card, and counts what one device would do.

Counts are facts about the compiled program. The modelled time is not a measurement: `hlo.py` says
how it is made. Where JAX has a GPU or a TPU, the step is also run there and timed.
"""

import argparse
import itertools
import re
import sys
import time
from typing import Any

import flops
import hlo
import jax
import numpy as np
import optax
import speed
from jax.experimental import topologies

import optax_mup as mup
from optax_mup._tables import table

# What XLA's compiler would otherwise ask the card.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.8.0"',
    "compile_time_toolkit_version": '"12.8.0"',
    "dnn_version": '"9.10.0"',
}
_TARGET = f"""
    platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info {{ major: 9 minor: 10 }}
    gpu_device_info {{ {" ".join(f"{key}: {value}" for key, value in DEVICE.items())} }}
"""
CARDS_IN_A_NODE = 8


def cards(count: int) -> list[Any]:
    nodes = max(count // CARDS_IN_A_NODE, 1)
    layout = f"1x{nodes}x{count // nodes}"
    try:
        found = topologies.get_topology_desc(
            platform="cuda", target_config=_TARGET, topology=layout
        )
    except (NotImplementedError, RuntimeError) as error:
        sys.exit(f"XLA's GPU compiler is not available: {error}\n`make h100` installs it.")
    return found.devices


def under_fsdp(shapes: Any, devices: list[Any]) -> Any:
    """Each matrix is sharded along its shorter side."""
    mesh = jax.sharding.Mesh(np.array(devices), ("fsdp",))

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        before = x.ndim - (2 if x.shape[-2] <= x.shape[-1] else 1)
        sharding = jax.NamedSharding(mesh, jax.P(*[None] * before, "fsdp"))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(placed, shapes)


def traced_step(tx: optax.GradientTransformation, params: Any, in_place: bool) -> Any:
    """An update and its application. The state and the params are donated.

    JAX pairs donated buffers with results in order. So unless `in_place` returns the state first,
    each weight takes its momentum's buffer, and a copy of the weights has to wait in between.
    """
    order = -1 if in_place else 1

    def step(grads: Any, state: Any, params: Any) -> tuple[Any, ...]:
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state)[::order]

    placed = mup.state_shardings(tx, params)
    state = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(tx.init, params),
        placed,
    )
    out = (jax.tree.map(lambda x: x.sharding, params), placed)[::order]
    return jax.jit(step, out_shardings=out, donate_argnums=(1, 2)).trace(params, state, params)


def measured_seconds(
    tx: optax.GradientTransformation, shapes: Any, given: argparse.Namespace
) -> float:
    step = traced_step(tx, shapes, given.in_place).lower().compile()
    params = mup.initialize(jax.random.key(0), shapes, layout=speed.LAYOUT)
    grads = jax.device_put(speed.gradients(params), jax.tree.map(lambda x: x.sharding, shapes))
    state, times = jax.jit(tx.init, out_shardings=mup.state_shardings(tx, params))(params), []
    for _ in range(given.repeats + 1):
        start = time.perf_counter()
        found = jax.block_until_ready(step(grads, state, params))
        times.append(time.perf_counter() - start)
        params, state = found[::-1] if given.in_place else found
    return float(np.median(times[1:]))


def row(
    tx: optax.GradientTransformation, shapes: Any, given: argparse.Namespace
) -> dict[str, float]:
    traced = traced_step(tx, under_fsdp(shapes, cards(given.devices)), given.in_place)
    compiled = traced.lower().compile()
    found = hlo.count(compiled.as_text())
    on_tpu = flops.products(traced.jaxpr, "tpu")
    return {
        "launches": found["launches"],
        "host waits": found["host_waits"],
        "GB moved": found["bytes"] / 1e9,
        "GB sent": found["sent"] / 1e9,
        **{f"GFLOP {precision}": found[precision] / 1e9 for precision in hlo.PEAK_FLOPS},
        "temporary GB": compiled.memory_analysis().temp_size_in_bytes / 1e9,
        "highest on TPU": sum(times for times, product in on_tpu if flops.is_highest(product)),
        "modelled ms": 1e3 * found["seconds"],
    }


def compare(shapes: Any, scanned: bool, given: argparse.Namespace) -> str:
    rows = {}
    for name, tx in speed.optimizers(scanned).items():
        if re.search(given.only, name):
            rows[name] = row(tx, shapes, given)
            if given.repeats:
                here = under_fsdp(shapes, jax.devices()[: given.devices])
                rows[name]["measured ms"] = 1e3 * measured_seconds(tx, here, given)
    if not rows:
        sys.exit(f"--only matches none of {', '.join(speed.optimizers(scanned))}.")
    for own, kind in itertools.product(rows.values(), ("modelled", "measured")):
        if baseline := rows.get("optax muon", {}).get(f"{kind} ms"):
            own[f"optax / this, {kind}"] = baseline / own[f"{kind} ms"]
    cells = [
        [name, *(f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in own.values())]
        for name, own in rows.items()
    ]
    return table(["optimizer", *next(iter(rows.values()))], cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    speed.add_model_options(parser, widths=[2048], layers=[4], forms=["scanned"])
    parser.add_argument(
        "--devices", type=int, default=1, help="under FSDP: up to 8, or whole nodes"
    )
    parser.add_argument(
        "--repeats", type=int, help="timed steps; 20 on enough accelerators, else 0"
    )
    parser.add_argument("--in-place", action="store_true", help="each buffer keeps its own role")
    given = parser.parse_args()
    if given.devices < 1 or given.devices % min(given.devices, CARDS_IN_A_NODE):
        parser.error(f"--devices must be from 1 to {CARDS_IN_A_NODE}, or a multiple of that")
    if any(width % given.devices for width in given.widths):
        parser.error("--devices must divide each of --widths")
    enough = given.devices <= jax.device_count()
    if given.repeats and not enough:
        parser.error(f"--repeats needs {given.devices} devices, and there are {jax.device_count()}")
    if given.repeats is None:
        given.repeats = 20 if enough and jax.default_backend() != "cpu" else 0
    measured = (
        f"measured on {jax.devices()[0].device_kind}" if given.repeats else "nothing measured"
    )
    print(f"JAX {jax.__version__}, compiled for {given.devices} × H100, {measured}")
    for width, layers, form in itertools.product(given.widths, given.layers, given.forms):
        scanned = form == "scanned"
        print(f"\nwidth {width}, {layers} {form} layers")
        print(compare(speed.model(width, layers, scanned), scanned, given), flush=True)


if __name__ == "__main__":
    main()
