"""Reads what each parameter is from the jaxpr of the forward pass. `infer.py` runs these in turn:

1. `graph.py` writes the jaxpr out as one flat graph, once `plain.py` has rid it of refs.
2. `uses.py` follows each parameter to where it meets an activation. `views.py` tracks its axes,
   and `weights.py` tells a frozen matrix or a quantiser's scale from an activation.
3. `structure.py` finds attention, residual streams, frozen layers and the last layer.
4. `roles.py` makes a `Reading` of each parameter's uses. `outputs.py` finds its fused pieces.
5. `factors.py` adds the muP factors, on the parameters that `sources.py` finds for them.
   `normalised.py` finds the matrices on which a factor would cancel.
"""
