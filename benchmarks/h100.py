"""Compiles each optimizer's step for H100s, with no card, and counts what one device would do.

Counts are facts about the compiled program. The modelled time is not a measurement: `hlo.py` says
how it is made. Where JAX has a GPU or a TPU, the step is also run there and timed.
"""

import argparse
import functools
import itertools
import sys
from typing import Any

import flops
import hlo
import jax
import jax.numpy as jnp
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
CARDS_IN_A_NODE = 8
# How often a step takes each piece of work that it may skip. docs/speed.md has the runs that give
# the mean share of steps at which the recipe measures its weights.
TURNS = {
    "cheapest": {},
    "dearest": {"refresh": 1, "measure": 1, "clip": 1},
    "mean": {"refresh": 1 / 4, "measure": 0.05},
}


def cards(
    count: int, name: str = "NVIDIA H100 80GB HBM3", device: dict[str, Any] = DEVICE
) -> list[Any]:
    target = f"""
        platform_name: "CUDA" device_description_str: "{name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{ {" ".join(f"{key}: {value}" for key, value in device.items())} }}
    """
    nodes = max(count // CARDS_IN_A_NODE, 1)
    layout = f"1x{nodes}x{count // nodes}"
    try:
        found = topologies.get_topology_desc(platform="cuda", target_config=target, topology=layout)
    except (NotImplementedError, RuntimeError) as error:
        sys.exit(f"XLA's GPU compiler is not available: {error}\n`make h100` installs it.")
    return found.devices


def under_fsdp(shapes: Any, devices: list[Any], replicas: int = 1) -> Any:
    """Each matrix is sharded along its shorter side, and repeated along a data axis."""
    mesh = jax.sharding.Mesh(np.array(devices).reshape(replicas, -1), ("data", "fsdp"))

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        before = x.ndim - (2 if x.shape[-2] <= x.shape[-1] else 1)
        sharding = jax.NamedSharding(mesh, jax.P(*[None] * before, "fsdp"))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(placed, shapes)


def state_like(tx: optax.GradientTransformation, params: Any) -> Any:
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(tx.init, params),
        mup.state_shardings(tx, params),
    )


def traced_step(tx: optax.GradientTransformation, params: Any) -> Any:
    """An update and its application, which overwrite the state and the params."""
    state = state_like(tx, params)
    out = jax.tree.map(lambda x: x.sharding, (state, params))
    step = jax.jit(speed.in_place(tx), out_shardings=out, donate_argnums=(1, 2))
    return step.trace(params, state, params)


def temporary_bytes(tx: optax.GradientTransformation, params: Any) -> int:
    """What a whole training step needs beside its gradients, on a batch too small to count."""

    def layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        return functools.reduce(lambda x, name: jnp.tanh(x @ weights[name]), speed.SHAPES, x), None

    def loss(params: Any, x: jax.Array) -> jax.Array:
        if isinstance(params, dict):
            return jax.lax.scan(layer, x, params)[0].sum()
        return functools.reduce(lambda x, weights: layer(x, weights)[0], params, x).sum()

    def step(state: Any, params: Any, x: jax.Array) -> tuple[Any, Any]:
        return speed.in_place(tx)(jax.grad(loss)(params, x), state, params)

    leaves, kept = jax.tree.leaves(params), (state_like(tx, params), params)
    batch = jax.ShapeDtypeStruct((8, min(leaves[0].shape[-2:])), jnp.float32)
    out = jax.tree.map(lambda x: x.sharding, kept)
    lowered: Any = jax.jit(step, out_shardings=out, donate_argnums=(0, 1)).lower(*kept, batch)
    gradients = speed.size(params) // leaves[0].sharding.mesh.shape["fsdp"]
    return lowered.compile().memory_analysis().temp_size_in_bytes - gradients


def measured_seconds(tx: optax.GradientTransformation, shapes: Any, repeats: int) -> float:
    step = traced_step(tx, shapes).lower().compile()
    params = mup.initialize(jax.random.key(0), shapes, radius=1.0, layout=speed.LAYOUT)
    state = jax.jit(tx.init, out_shardings=mup.state_shardings(tx, params))(params)
    return float(speed.in_turns([speed.step_seconds(step, state, params)], repeats).mean())


def row(tx: optax.GradientTransformation, params: Any) -> dict[str, float]:
    """Counts are of the cheapest step. Post clip takes that while slack, or else the dearest."""
    traced = traced_step(tx, params)
    triton, cublas = (
        traced.lower().compile({"xla_gpu_enable_triton_gemm": on}).as_text() for on in (True, False)
    )
    found, on_tpu = hlo.count(triton), flops.products(traced.jaxpr, "tpu")
    return {
        "launches": found["launches"],
        "host waits": found["host_waits"],
        "GB moved": found["bytes"] / 1e9,
        "GB sent": found["sent"] / 1e9,
        "GFLOP": sum(found[precision] for precision in hlo.PEAK_FLOPS) / 1e9,
        "temporary GB": temporary_bytes(tx, params) / 1e9,
        "highest on TPU": sum(times for times, product in on_tpu if flops.is_highest(product)),
        **{
            f"{prefix}{kind} ms": 1e3 * hlo.count(text, turns=turns)["seconds"]
            for prefix, text in (("", triton), ("cuBLAS ", cublas))
            for kind, turns in TURNS.items()
        },
    }


def compare(shapes: Any, names: list[str], given: argparse.Namespace) -> str:
    rows, made = {}, speed.optimizers(shapes)
    for name in names:
        rows[name] = row(made[name], under_fsdp(shapes, cards(given.devices), given.replicas))
        if given.repeats:
            here = under_fsdp(shapes, jax.devices()[: given.devices], given.replicas)
            rows[name]["measured ms"] = 1e3 * measured_seconds(made[name], here, given.repeats)
    for own, kind in itertools.product(rows.values(), ("mean", "cuBLAS mean", "measured")):
        if baseline := rows.get(speed.BASELINE, {}).get(f"{kind} ms"):
            own[f"speed, {kind}"] = baseline / own[f"{kind} ms"]
    cells = [
        [what, *(f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in (r[what] for r in rows.values()))]
        for what in rows[names[0]]
    ]
    return table(["", *names], cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    speed.add_model_options(parser, widths=[2048], layers=[4], forms=["scanned"])
    parser.add_argument(
        "--devices", type=int, default=1, help="under FSDP: up to 8, or whole nodes"
    )
    parser.add_argument(
        "--repeats", type=int, help="timed steps; 20 on enough accelerators, else 0"
    )
    parser.add_argument("--replicas", type=int, default=1, help="the size of a data axis")
    given = parser.parse_args()
    names = speed.chosen(parser, given.only)
    if given.devices < 1 or given.devices % min(given.devices, CARDS_IN_A_NODE):
        parser.error(f"--devices must be from 1 to {CARDS_IN_A_NODE}, or a multiple of that")
    if given.replicas < 1 or given.devices % given.replicas:
        parser.error("--replicas must divide --devices")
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
        print(f"\nwidth {width}, {layers} {form} layers")
        print(compare(speed.model(width, layers, form == "scanned"), names, given), flush=True)


if __name__ == "__main__":
    main()
