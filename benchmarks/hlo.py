"""Counts what one device does in a compiled program, and models the time that an H100 takes.

In the model, a kernel takes a launch, and then the longer of its products at the card's peak and
its bytes at the card's bandwidth. Nothing overlaps. A conditional counts as its dearest branch. A
loop that ends on the data counts as often as the caller says of its name, and otherwise as not
entered. Each is a wait for the host.
"""

import collections
import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

# By the second, from NVIDIA's data sheet for the H100 SXM.
PEAK_FLOPS = {"half": 989e12, "tf32": 495e12, "float32": 67e12}
MEMORY_BYTES = 3.35e12
# One card's share of a cluster's network, at 400 Gb/s.
NETWORK_BYTES = 50e9
# Between the cards of one node, in each direction.
NVLINK_BYTES = 450e9
LAUNCH_SECONDS = 3e-6

_COLLECTIVES = {"all-to-all", "all-gather", "all-reduce", "reduce-scatter", "collective-permute"}
_BOOKKEEPING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
_BOOKKEEPING |= {"after-all", "opt-barrier", "add-dependency"}
_HEADER = re.compile(r"(ENTRY )?%(\S+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")
_SUMMED_AXES = re.compile(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^]}]*)')

# With `seconds`, `launches`, `host_waits`, `bytes`, `collectives`, `sent`, and FLOPs by precision.
Counts = collections.defaultdict[str, float]


class _Instruction(NamedTuple):
    name: str
    kind: str
    operation: str
    operands: list[str]
    attributes: str

    def callees(self, *attributes: str) -> list[str]:
        listed = re.findall(rf"\b(?:{'|'.join(attributes)})=(\{{.*?\}}|%[\w.-]+)", self.attributes)
        return re.findall(r"%([\w.-]+)", " ".join(listed))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _bytes(kind: str) -> int:
    arrays = _ARRAY.findall(kind)
    return sum(int(bits or 8) // 8 * math.prod(_numbers(shape)) for bits, shape in arrays)


def _parse(text: str) -> dict[str, list[_Instruction]]:
    """By computation. An instruction's operands are given by their types."""
    computations, kinds, current = {}, {}, []
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations["entry" if header[1] else header[2]] = []
        elif found := _INSTRUCTION.match(line):
            name, kind, operation, operands, attributes = found.groups()
            kinds[name] = kind
            given = [kinds[operand] for operand in re.findall(r"%([\w.-]+)", operands)]
            current.append(_Instruction(name, kind, operation, given, attributes))
    return computations


def _add(total: Counts, part: dict[str, float], times: float = 1) -> None:
    for key, value in part.items():
        total[key] += times * value


def _unread(parts: list[_Instruction], read: list[int]) -> int:
    """The bytes of a kernel's operands that it skips, because it takes only a part of them."""
    left, skipped = list(read), 0
    for part in parts:
        if (
            part.operation in ("dynamic-slice", "gather")
            and (whole := _bytes(part.operands[0])) in left
        ):
            left.remove(whole)
            skipped += whole - _bytes(part.kind)
    return skipped


def _attention_flops(call: _Instruction) -> float:
    """Of a call to cuDNN's causal attention, which skips the masked half."""
    batch, time, heads, size = _numbers(_ARRAY.findall(call.operands[0])[0][1])
    products = 5 if "fmhaSoftmaxBackward" in call.attributes else 2
    return products * batch * heads * time * time * size


def count(text: str, network: float = NETWORK_BYTES, turns: Mapping[str, float] = {}) -> Counts:
    """From `compiled.as_text()`. `turns` has the mean turns of each named loop in a step."""
    computations = _parse(text)

    def within(instruction: _Instruction) -> list[_Instruction]:
        inner = (i for name in instruction.callees("calls") for i in computations[name])
        return [instruction, *(each for i in inner for each in within(i))]

    def kernel(instruction: _Instruction) -> Counts:
        found, parts = Counts(float), within(instruction)
        written, read = _bytes(instruction.kind), [_bytes(x) for x in instruction.operands]
        if any(part.operation.removesuffix("-start") in _COLLECTIVES for part in parts):
            # The result of an asynchronous start also holds its operands.
            sent = max(sum(read), written - sum(read) * instruction.operation.endswith("-start"))
            _add(found, {"collectives": 1, "sent": sent})
            found["seconds"] = LAUNCH_SECONDS + sent / network
            return found
        for part in parts:
            if "__cudnn$fmha" in part.attributes:
                found["half"] += _attention_flops(part)
            elif summed := _SUMMED_AXES.search(part.attributes):
                (bits, left), (_, out) = (
                    _ARRAY.findall(x)[0] for x in (part.operands[0], part.kind)
                )
                depth = math.prod(_numbers(left)[axis] for axis in _numbers(summed[1]))
                wide = "float32" if "highest" in part.attributes.lower() else "tf32"
                half = bits == "16" or "bf16_bf16_f32" in part.attributes.lower()
                found["half" if half else wide] += 2 * depth * math.prod(_numbers(out))
        moved = written + sum(read)
        if instruction.operation == "fusion" and "dynamic" in instruction.name:
            # A slice touches only its own part. The smallest operands are its indices.
            moved = 2 * min([written, *(size for size in read if size > 64)])
        else:
            moved -= _unread(parts, read)
        busy = sum(found[precision] / peak for precision, peak in PEAK_FLOPS.items())
        _add(found, {"launches": 1, "bytes": moved})
        found["seconds"] = LAUNCH_SECONDS + max(busy, moved / MEMORY_BYTES)
        return found

    @functools.cache
    def total(name: str) -> Counts:
        found = Counts(float)
        for each in computations[name]:
            if each.operation == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)"', each.attributes)
                named = re.search(r'op_name="[^"]*?(\w+)/while"', each.attributes)
                times = int(trips[1]) if trips else turns.get(named[1], 0) if named else 0
                _add(found, total(*each.callees("body")), times)
                if not trips:
                    _add(found, total(*each.callees("condition")), 1 + times)
                    found["host_waits"] += 1 + times
            elif each.operation == "conditional":
                branches = map(total, each.callees(r"\w+_computations?"))
                _add(found, max(branches, key=lambda branch: branch["seconds"]))
                found["host_waits"] += 1
            elif each.operation == "call":
                _add(found, total(*each.callees("to_apply")))
            elif each.operation not in _BOOKKEEPING and not each.operation.endswith("-done"):
                _add(found, kernel(each))
        return found

    return total("entry")
