"""Counts what one device does in a compiled program, each loop's body once for every turn."""

from benchmarks import hlo


def counts(compiled):
    found = hlo.count(compiled.as_text())
    flops = sum(found[precision] for precision in hlo.PEAK_FLOPS)
    return {"flops": flops, "collectives": int(found["collectives"]), "sent": found["sent"]}
