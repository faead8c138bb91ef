"""Compiles the trainer's whole step for H100s, with no card: its memory, and the optimizer's share.

Memory is the compiler's own layout. Times are modelled, as `hlo.py` says.
"""

import argparse
import tomllib
from pathlib import Path
from typing import Any
from unittest import mock

import h100
import hlo
from jax._src.cudnn import fused_attention_stablehlo

from optax_mup._lab import settings
from optax_mup._lab.config import BYTES, Config
from optax_mup._lab.train import sizes
from optax_mup._lab.train.learner import Learner
from optax_mup._lab.train.mesh import make_mesh
from optax_mup._tables import table

_SHIPPED = {"h100": 1, "h100x8": 8, "pod": 32}
# JAX takes three quarters of a card by default.
_USABLE_BYTES = 0.75 * h100.DEVICE["device_memory_size"]


def row(config: Config, devices: int) -> dict[str, str]:
    vocabulary = config.vocabulary or BYTES
    mesh = make_mesh(config, h100.cards(devices))
    learner = Learner(config, vocabulary, mesh)
    estimate = sizes.gpu_estimate(config, learner.params, learner.opt_state, mesh)
    # JAX asks the installed cuDNN for its version while it traces. Compiling does not need it.
    with mock.patch.object(fused_attention_stablehlo, "check_cudnn_version", return_value=91000):
        compiled = learner.compiled_step
    update = h100.traced_step(learner.tx, learner.params)
    network = hlo.NVLINK_BYTES if devices <= h100.CARDS_IN_A_NODE else hlo.NETWORK_BYTES
    step, own = (
        hlo.count(x.as_text(), network, h100.TURNS["mean"])
        for x in (compiled, update.lower().compile())
    )
    # A real step hides much of the model's traffic behind its products.
    hidden = step["seconds"] - (step["sent"] - own["sent"]) / network
    peak = sizes.peak_bytes(compiled)
    return {
        "rule": config.rule,
        "H100s": str(devices),
        "parameters": f"{sizes.parameters(config, vocabulary) / 1e6:,.0f}M",
        "tokens": f"{config.batch_size * config.context:,}",
        "GB a device": f"{peak / 1e9:.1f}",
        "estimate": f"{estimate / 1e9:.1f}",
        "fits": "yes" if peak <= _USABLE_BYTES else "no",
        "model TFLOP": f"{sizes.flops(config, vocabulary) / devices / 1e12:.0f}",
        "compiled TFLOP": f"{sum(step[kind] for kind in hlo.PEAK_FLOPS) / 1e12:.0f}",
        "step ms": f"{1e3 * step['seconds']:.0f}",
        "optimizer ms": f"{1e3 * own['seconds']:.1f}",
        "share": f"{own['seconds'] / step['seconds']:.1%}",
        "with traffic hidden": f"{own['seconds'] / hidden:.1%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(_SHIPPED), help="one of the shipped configs")
    parser.add_argument("--devices", type=int, help="in place of the number that it names")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="as in TOML")
    parser.add_argument("--rule", help="in place of the config's")
    given = parser.parse_args()
    changes: dict[str, Any] = tomllib.loads("\n".join(given.set))
    changes |= {"rule": given.rule} if given.rule else {}
    rows = {
        name: row(
            settings.load(Path(__file__).parents[1] / f"configs/{name}.toml", changes),
            given.devices or devices,
        )
        for name, devices in _SHIPPED.items()
        if given.only in (None, name)
    }
    header = ["config", *next(iter(rows.values()))]
    print(table(header, [[name, *own.values()] for name, own in rows.items()]))
    if any(own["fits"] == "no" for own in rows.values()):
        raise SystemExit(f"A step needs more than the {_USABLE_BYTES / 1e9:.1f} GB that JAX takes.")


if __name__ == "__main__":
    main()
