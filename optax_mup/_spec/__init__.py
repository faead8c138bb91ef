"""What each parameter is, as a table by path.

1. `trace/` fills the table from the forward pass, or else `names/` guesses it. An entry is a
   `Reading`.
2. `amend.py` applies the user's rules to each entry, which gives a `ParamSpec`.
3. A `Layout` keeps the result, and the rest of the library looks it up with `specs_of`.
"""

from optax_mup._spec.layout import Layout, LayoutLike, as_layout
from optax_mup._spec.messages import doubt_warning
from optax_mup._spec.param import DEFAULT_RADIUS, ParamSpec
from optax_mup._spec.resolve import resolve, specs_of
from optax_mup._spec.rules import Rule
from optax_mup._spec.trace.infer import infer_layout
