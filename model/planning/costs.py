"""Counts a program's FLOPs and its communication between devices, without running it."""

import collections
import functools
import math
import re
from typing import Any

import jax.extend
from jax.interpreters import partial_eval


def matmul_flops(jaxpr: Any) -> int:
    """Counts matmul FLOPs over all devices, so replicated work counts once per device.

    Unlike XLA's estimate, this counts every iteration of a scan. It counts one iteration of a while
    loop, and the largest branch of a `cond`. A loop or matmul can declare its cost with the named
    scope `flops=N`. A grouped matmul does so to count each row once, without padding.
    """
    return _flops(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _flops(jaxpr: Any) -> int:
    return sum(map(_flops_of_equation, jaxpr.eqns))


def _flops_of_equation(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    inputs, outputs = ([v.aval.shape for v in vs] for vs in (equation.invars, equation.outvars))
    stated = re.search(r"flops=(\d+)", str(equation.source_info.name_stack))
    if stated and name in ("dot_general", "while"):
        return int(stated[1])
    if name == "dot_general":
        contracted = params["dimension_numbers"][0][0]
        return 2 * math.prod(outputs[0]) * math.prod(inputs[0][axis] for axis in contracted)
    inner = [_flops(part) for part in jax.extend.core.jaxprs_in_params(params)]
    if name == "cond":
        return max(inner)
    if name == "shard_map":
        return sum(inner) * params["mesh"].size
    return sum(inner) * (params["length"] if name == "scan" else 1)


_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|reduce-scatter|all-to-all|ragged-all-to-all|collective-permute"
    r"|collective-broadcast)(-done)?"
)
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")


def collective_bytes(hlo: str) -> int:
    """Counts the bytes that go through collectives on one device, from optimised HLO text.

    A collective counts as its whole array: an all-gather's output, or a reduce-scatter's input. A
    loop's body is multiplied by its trip count if XLA knows that, and otherwise counts once.
    """
    own: dict[str, int] = collections.Counter()
    calls: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
    types: dict[str, str] = {}
    entry = computation = ""
    for line in hlo.splitlines():
        if header := _COMPUTATION.match(line):
            computation = header[2]
            entry = computation if header[1] else entry
        elif instruction := _INSTRUCTION.match(line):
            name, types[name], op, operands, rest = instruction.groups()
            if op == "reduce-scatter":
                own[computation] += sum(_bytes(types[x]) for x in _names(operands))
            elif _COLLECTIVE.fullmatch(op):
                own[computation] += _bytes(types[name])
            if not op.endswith("-done"):  # Both ends of an asynchronous call may name its body.
                turns = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                called = _names(" ".join(_CALLED.findall(rest)))
                calls[computation] += [(each, int(turns[1]) if turns else 1) for each in called]

    @functools.cache
    def total(computation: str) -> int:
        return own[computation] + sum(turns * total(each) for each, turns in calls[computation])

    return total(entry)


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)


def _bytes(types: str) -> int:
    return sum(
        int(bits or 8) * math.prod(map(int, re.findall(r"\d+", shape))) // 8
        for bits, shape in _ARRAY.findall(types)
    )
