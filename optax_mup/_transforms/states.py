"""A pickle names each class by its module, and format 1 had these here."""

from optax_mup._rules.states import HiddenRmsState, RmsState, SpectralState, SphereState

__all__ = ["HiddenRmsState", "RmsState", "SpectralState", "SphereState"]
