"""What each parameter is. It reads paths, shapes and layer types, and never a value."""

from optax_mup._spec.layout import Layout, LayoutLike, as_layout
from optax_mup._spec.messages import doubt_warning
from optax_mup._spec.names.words import key_path
from optax_mup._spec.param import DEFAULT_RADIUS, ParamSpec
from optax_mup._spec.resolve import resolve, specs_of
from optax_mup._spec.rules import Rule
from optax_mup._spec.trace.infer import infer_layout
