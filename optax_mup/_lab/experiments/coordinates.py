"""`optax-mup coord-check`: the library's coordinate check, on the trainer's model."""

from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

import optax_mup as mup
from optax_mup._lab.commands import CoordCheck
from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError
from optax_mup._lab.experiments.experiment import Experiment
from optax_mup._lab.experiments.plan import Variant
from optax_mup._lab.train import folder, learner, optimizer, sizes
from optax_mup._lab.train.log import FolderLog
from optax_mup._lab.train.mesh import make_mesh
from optax_mup._lab.train.resume import require_unchanged

_STEPS = 5
# The most batches that `mup.coord_check` takes.
_MAX_STEPS = 1000


class _SavedMeasurements(dict[int, Any]):
    """Keeps each width's measurements in a folder of its own, as soon as they are made."""

    def __init__(self, experiment: Experiment, configs: dict[int, Config], checksum: int) -> None:
        self._experiment, self._configs, self._checksum = experiment, configs, checksum
        for width, config in configs.items():
            require_unchanged(self._path(width), config, checksum)
            if layers := folder.read_run(self._path(width)).get("layers"):
                super().__setitem__(width, layers)

    def _path(self, width: int) -> Path:
        return self._experiment.path / f"width={width}"

    def __setitem__(self, width: int, layers: Any) -> None:
        super().__setitem__(width, layers)
        config = self._configs[width].model_copy(update={"out": str(self._path(width))})
        with FolderLog(config, self._checksum, resume=True) as run:
            run.report(status="finished", layers=layers)
        self._experiment.count(f"width {width}: measured")


def check(variant: Variant[CoordCheck], steps: int | None, out: Path) -> None:
    widths = variant.grid.widths or []
    steps = steps or _STEPS
    if len(widths) < 2:
        raise UserError("a slope needs two or more `widths`. Add one.")
    if steps > _MAX_STEPS:
        raise UserError(f"`--steps` is {steps}, and the limit is {_MAX_STEPS}. A few are enough.")
    # A schedule would spend these few steps on its warm-up.
    flat: dict[str, Any] = {"warmup": 0, "cooldown": 0}
    flat |= dict.fromkeys({"initial_momentum", "final_momentum"} & variant.config.model_fields_set)
    configs = {w: variant.at(width=w, steps=steps, **flat) for w in widths}
    experiment, config = Experiment(out), configs[widths[0]]
    corpus, widest = experiment.corpus(config), configs[widths[-1]]
    # The check runs on one device, whatever the config's mesh.
    sizes.require_least_room(widest, corpus.vocabulary, make_mesh(Config()))
    measured = _SavedMeasurements(experiment, configs, corpus.checksum)

    layouts = {width: optimizer.read_layout(configs[width], corpus.vocabulary) for width in widths}

    def build(width: int) -> Any:
        # The check reads each module's output, which `remat` and a chunked loss would hide.
        plain = configs[width].model_copy(update={"remat": False})
        graph, blank = learner.blank_model(plain, corpus.vocabulary)
        return nnx.merge(graph, learner.first_params(plain, layouts[width], blank))

    def loss(model: Any, tokens: jax.Array) -> jax.Array:
        model = optimizer.seen(config, layouts[model.head.in_features], model)
        return learner.loss_and_signals(model, tokens, may_chunk=False)[0]

    def tx(width: int) -> optax.GradientTransformation:
        return optimizer.build(config, layouts[width])

    batches = [corpus.batch(config.seed, i, config.part_size, config.context) for i in range(steps)]
    with experiment.running(CoordCheck.name, len(widths)):
        for width in measured:
            experiment.count(f"width {width}: measured (done before)")
        report = mup.coord_check(build, loss, batches, tx, widths=widths, cache=measured)
    layers = {
        name: {key: values.tolist() for key, values in layer._asdict().items()}
        for name, layer in report.items()
    }
    results = {"passed": report.passed, "offenders": report.offenders, "widths": widths}
    results |= {"status": report.status, "doubts": report.doubts}
    experiment.publish(str(report), results | {"layers": layers}, report.plot())
    if not report.passed:
        raise UserError(report.verdict)
