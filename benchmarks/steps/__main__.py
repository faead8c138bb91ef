"""The runs behind `mup.recipe`: `python -m benchmarks.steps COMMAND`.

  race [nanogpt python ...]       steps to the loss of a tuned Muon, and runs/steps.png
  ablation                        the recipe with one part changed at a time
  scaling                         the best rate against steps, batch size and depth
  bounds                          wrong rates, bad batches and 8 bits, and runs/rates.png
  ceiling                         the loss with and without a ceiling on the logits
  schedules                       an extended run, and a plateau
  half-weights                    weights in bfloat16, beside float32
  fine-tuning                     in the environment of `make models`

Every finished run is kept in runs/steps.jsonl, so a command resumes. Delete that file after a
change to the library.
"""

import sys

from benchmarks.steps import (
    ablation,
    bounds,
    ceiling,
    fine_tuning,
    half_weights,
    race,
    scaling,
    schedules,
)

COMMANDS = {
    "ablation": ablation.main,
    "scaling": scaling.main,
    "bounds": bounds.main,
    "ceiling": ceiling.main,
    "schedules": schedules.main,
    "half-weights": half_weights.main,
    "fine-tuning": fine_tuning.main,
}

match sys.argv[1:]:
    case ["race", *names] if set(names) <= set(race.RACES):
        race.main(names)
    case [name] if name in COMMANDS:
        COMMANDS[name]()
    case _:
        sys.exit(__doc__)
