"""How the recipe's best rate moves with a run's sizes, and whether `mup.transfer` predicts it."""

import numpy as np

import optax_mup as mup
from benchmarks.steps.runs import final_loss, recipe
from benchmarks.steps.tasks import Task

BASE = Task("shakespeare", 64, 2, 12, 500)
OTHER_SIZES = {"steps": (2000,), "batch": (48,), "layers": (8,)}
# It differs from every fitted run in all four sizes.
LARGE = Task("shakespeare", 96, 3, 32, 1200)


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


def predict() -> None:
    base, _ = best_rate(BASE)
    rate = mup.transfer(
        base,
        steps=(BASE.steps, LARGE.steps),
        batch_size=(BASE.batch, LARGE.batch),
    )["learning_rate"]
    rate = float(f"{rate:.2g}")
    cost = final_loss(LARGE, recipe, learning_rate=rate) - best_rate(LARGE, rate)[1]
    print(f"The predicted rate, {rate}, costs {cost:.4f} in loss against the best.")
