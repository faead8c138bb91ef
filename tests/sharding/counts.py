"""Counts what one device does in a compiled program, each loop's body once for every turn."""

import collections
import functools
import math
import re

COLLECTIVES = ("all-to-all", "all-gather", "all-reduce", "reduce-scatter", "collective-permute")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*)")


def _sizes(text):
    return [int(n) for n in re.findall(r"\d+", text)]


def counts(compiled):
    """Matmul `flops` and `collectives`. A loop that ends on the data counts once."""
    bodies, shapes = collections.defaultdict(list), {}
    for line in compiled.as_text().splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            current = "entry" if header[1] else header[2]
        elif instruction := _INSTRUCTION.match(line):
            name, kind, operation, rest = instruction.groups()
            shapes[current, name] = _sizes(re.search(r"\[.*?\]|$", kind)[0])
            bodies[current].append((name, operation, rest))

    @functools.cache
    def total(body):
        found = collections.Counter()
        for name, operation, rest in bodies[body]:
            if operation == "dot":
                left = shapes[body, re.search(r"%([^,]+)", rest)[1]]
                summed = _sizes(re.search(r"lhs_contracting_dims={(.*?)}", rest)[1])
                found["flops"] += 2 * math.prod(shapes[body, name] + [left[i] for i in summed])
            found["collectives"] += operation.removesuffix("-start") in COLLECTIVES
            turns = re.search(r'known_trip_count":{"n":"(\d+)"', rest)
            for callee in re.findall(r"(?:calls|body|to_apply)=%([\w.-]+)", rest):
                found.update(
                    {k: n * (int(turns[1]) if turns else 1) for k, n in total(callee).items()}
                )
        return found

    return total("entry")
