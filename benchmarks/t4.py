"""Compiles every program of the trainer's commands for Colab's T4, with no card.

A T4 has no bfloat16 products, and XLA refuses some ways to ask for one. Each command runs on the
CPU, which claims to be a T4, and whatever it compiles is also lowered and compiled for a real one.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import h100
import jax
import numpy as np
from jax._src.interpreters import pxla
from jax.extend.core import jaxpr_as_fun

from optax_mup._lab import entry

# What XLA's compiler would otherwise ask the card.
_DEVICE = h100.DEVICE | {
    "core_count": 40,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.59,
    "device_memory_size": 15_828_320_256,
    "memory_bandwidth": 320_064_000_000,
    "l2_cache_size": 4 * 2**20,
    "shared_memory_per_core": 64 * 2**10,
    "shared_memory_per_block_optin": 64 * 2**10,
    "threads_per_core_limit": 1024,
    "cuda_compute_capability": "{ major: 7 minor: 5 }",
}
_MODEL = "--compute-dtype bfloat16 --layers 1 --steps 2"
_COMMANDS = {
    "dry-run": f"train {_MODEL} --width 64 --dry-run --experts 3 --scan-layers --remat",
    "recipe": f"train {_MODEL} --width 64 --out run",
    "sso": f"train {_MODEL} --width 64 --rule sso",
    "bfloat16-optimizer": f"train {_MODEL} --width 64 --ns-dtype bfloat16",
    "sample": "sample run --length 3",
    "coord-check": f"coord-check {_MODEL} --steps 5 --widths 64 512 --rule adamw",
    "sweep": f"sweep {_MODEL} --widths 64 --rule muon --learning-rates 0.05",
    "compare": "compare run/config.toml --context 32 --seeds 1 --out compared",
}


@contextlib.contextmanager
def also_for(card: Any) -> Iterator[dict[str, list[str]]]:
    """Gives the names of the programs that have compiled, and the errors of the others."""
    lower, found = pxla.lower_sharding_computation, {"compiled": [], "refused": []}

    def on_the_card(aval: Any) -> jax.ShapeDtypeStruct:
        axes = aval.sharding.mesh.axis_names
        mesh = jax.sharding.Mesh(np.full((1,) * len(axes), card), axes)
        to = jax.NamedSharding(mesh, jax.P()) if axes else jax.sharding.SingleDeviceSharding(card)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=to, weak_type=aval.weak_type)

    def twice(program: Any, *given: Any, **named: Any) -> Any:
        name, out = program.jaxpr.debug_info.func_name, jax.sharding.SingleDeviceSharding(card)
        with mock.patch.object(pxla, "lower_sharding_computation", lower):
            same = jax.jit(jaxpr_as_fun(program), out_shardings=out)
            try:
                same.lower(*map(on_the_card, program.in_avals)).compile()
                found["compiled"].append(name)
            except jax.errors.JaxRuntimeError as error:
                found["refused"].append(f"{name}: {str(error).splitlines()[0][:160]}")
        return lower(program, *given, **named)

    with (
        mock.patch.object(pxla, "lower_sharding_computation", twice),
        mock.patch.object(jax.Device, "compute_capability", "7.5", create=True),
    ):
        yield found


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    (card,) = h100.cards(1, "Tesla T4", _DEVICE)
    failed = False
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, flags in _COMMANDS.items():
            with also_for(card) as found, contextlib.redirect_stdout(io.StringIO()):
                status = entry.main(flags.split())
            compiled, refused = found["compiled"], found["refused"]
            print(f"{name}: status {status}, {len(compiled)} compiled, {len(refused)} refused")
            print("".join(f"  {error}\n" for error in refused), end="", flush=True)
            failed |= bool(status or refused or not compiled)
    if failed:
        raise SystemExit("A command would not run on a T4.")


if __name__ == "__main__":
    main()
