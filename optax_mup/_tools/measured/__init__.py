"""Checks a layout by measurement, so that it need not trust how the tracer read the model.

1. `gradients.py` takes the loss and its gradient on the batch.
2. `sites.py` finds the places where each parameter meets another array.
3. `probes.py` changes half of a parameter at a time, and sees what changes there.
4. `claims.py` compares that with what the layout says. `check.py` runs these, and words the error.
"""
