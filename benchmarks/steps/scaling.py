"""How the recipe's best rate moves with a run's sizes."""

import numpy as np

from benchmarks.steps.runs import final_loss, recipe
from benchmarks.steps.tasks import Task

BASE = Task("shakespeare", 64, 2, 12, 500)
OTHER_SIZES = {"steps": (250, 2000), "batch": (6, 48), "layers": (1, 8)}


def best_rate(task: Task, rate: float = 0.04) -> tuple[float, float]:
    """The vertex of a parabola through the best of rates that double, and its two neighbours."""
    while True:
        rates = [rate / 2, rate, 2 * rate]
        losses = [final_loss(task, recipe, learning_rate=x) for x in rates]
        if (best := int(np.argmin(losses))) == 1:
            break
        rate = rates[best]
    parabola = np.polyfit(np.log(rates), losses, 2)
    vertex = -parabola[1] / 2 / parabola[0]
    print(f"{task}: best {np.exp(vertex):.4f}, from {np.round(rates, 4)} {np.round(losses, 4)}")
    return float(np.exp(vertex)), float(np.polyval(parabola, vertex))


def main() -> None:
    base, _ = best_rate(BASE)
    for name, others in OTHER_SIZES.items():
        # Longer runs are dear, so their search starts nearer to its end.
        tasks = [BASE._replace(**{name: size}) for size in others]
        rates = [best_rate(task, 0.02 if task.steps > 1000 else 0.04)[0] for task in tasks]
        sizes = [getattr(BASE, name), *others]
        slope = np.polyfit(np.log(sizes), np.log([base, *rates]), 1)[0]
        print(f"The best rate goes as {name}^{slope:.2f}\n", flush=True)
