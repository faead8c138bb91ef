"""Counts one device's matmul FLOPs and collectives in compiled updates, on eight simulated devices.

Run it from the repository's root, as `python -m benchmarks.mesh`.
"""

import itertools

import jax

import optax_mup as mup
from optax_mup._tables import table
from tests.engine import models
from tests.engine.counts import counts


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    tx, rows = mup.sso(0.05, layout=models.RULES), []

    def count(mesh: jax.sharding.Mesh, layout: str, scanned: bool) -> dict[str, float]:
        return counts(models.compiled_update(tx, models.shapes(mesh, layout, 48, scanned)))

    for layout in models.LAYOUTS:
        total, row = count(models.mesh_of("auto", (1, 1)), layout, True)["flops"], [layout]
        for kind, scanned in itertools.product(models.KINDS, (False, True)):
            found = count(models.mesh_of(kind), layout, scanned)
            row.append(f"{8 * found['flops'] / total:.2f}x, {found['collectives']}")
        rows.append(row)
    forms = [" ".join(each) for each in itertools.product(models.KINDS, ("separate", "scanned"))]
    print("FLOPs over an eighth of one device's, and collectives, for SSO on 48 layers")
    print(table(["layout", *forms], rows))


if __name__ == "__main__":
    main()
