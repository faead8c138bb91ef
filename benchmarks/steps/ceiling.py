"""What the ceiling on the logits costs at the default rate, and saves at 8 times that."""

import numpy as np

from benchmarks.steps.runs import final_loss, recipe
from benchmarks.steps.tasks import CONTEXT, Task
from optax_mup._recipe import defaults
from optax_mup._tables import table

# Each with its number of seeds.
TASKS = {
    "Copying, one head": (Task("copy", 32, 2, 16, 1000), 3),
    "Python source, two heads": (Task("python", 64, 2, 96, 340), 1),
    "Shakespeare, eight heads": (Task("shakespeare", 256, 1, 12, 300), 1),
}


def _loss(task: Task, seeds: int, factor: float, max_logit: str | None) -> str:
    rate = factor * defaults(task.steps, task.batch * CONTEXT)["learning_rate"]
    given = {"learning_rate": rate, "max_logit": max_logit}
    return f"{np.mean([final_loss(task, recipe, i, **given) for i in range(seeds)]):.4f}"


def main() -> None:
    rows = [
        [name, *(_loss(*own, factor, x) for factor in (1, 8) for x in ("auto", None))]
        for name, own in TASKS.items()
    ]
    print(table(["task", "default", "no ceiling", "rate x 8", "and no ceiling"], rows))
