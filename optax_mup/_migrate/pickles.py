"""A pickle names each class by its module. Importing this lets old ones find those that moved."""

import sys
from types import ModuleType

from optax_mup._migrate.layouts import PickledTuple
from optax_mup._rules import states

_STATES = ("HiddenRmsState", "RmsState", "SpectralState", "SphereState")
_MOVED = {
    "_transforms": {},
    "_transforms.states": {name: getattr(states, name) for name in _STATES},
    "_spec.outline": {"Outline": PickledTuple},
    "_spec.traced": {"Traced": PickledTuple},
    "_spec.names.evidence": {"Reading": PickledTuple},
}
for _name, _classes in _MOVED.items():
    _module = sys.modules[f"optax_mup.{_name}"] = ModuleType(f"optax_mup.{_name}")
    vars(_module).update(_classes)
