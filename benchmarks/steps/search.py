"""A search of one setting at a time, by factors of two."""

from collections.abc import Callable, Sequence

_AT_MOST_1 = ("warmup", "cooldown", "forget", "forget_b1", "forget_b2")
# A smaller gain in loss is taken for noise.
_LEAST_GAIN = 0.0005


def tune(
    loss: Callable[..., float], start: dict[str, float], order: Sequence[str]
) -> tuple[dict[str, float], int]:
    """Doubles or halves each setting while that helps. Returns the best, and the runs it took."""
    best, tried = dict(start), {tuple(start.values())}
    for name in order:
        for factor in (2, 0.5):
            moved = False
            while (value := best[name] * factor) <= 1 or name not in _AT_MOST_1:
                trial = best | {name: value}
                tried.add(tuple(trial.values()))
                if not loss(**trial) < loss(**best) - _LEAST_GAIN:
                    break
                best, moved = trial, True
            if moved:
                break
    return best, len(tried)
