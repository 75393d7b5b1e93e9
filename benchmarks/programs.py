"""Count the launches, and the waits for the host, in the text of a program compiled for a GPU."""

import re
from collections.abc import Mapping

# Any other instruction counts as a launch, copies too.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


def cost(text: str, turns: Mapping[str, float]) -> tuple[float, float]:
    """`turns` has the total for each loop of unknown length, by the scope that it is in.

    Such a loop waits at each test of its condition. A `cond` waits too, and is taken to go the way
    that costs more.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def of(name: str, times: float) -> complex:
        """Launches + waits × i."""
        total = 0j
        for line in bodies[name].splitlines():
            kind = re.search(r" ([a-z][\w-]*)\(", line.partition(" = ")[2])[1]
            named = dict(re.findall(r"(\w+)=%([\w.-]+)", line))
            if kind == "while":
                if known := re.search(r'known_trip_count":\{"n":"(\d+)"', line):
                    total += of(named["body"], times * int(known[1]))
                else:
                    scope = re.search(r'(\w+)\)*/while"', line)
                    if not scope or scope[1] not in turns:
                        raise ValueError(
                            f"a loop has no count: {line.partition('op_name')[2][:200]}"
                        )
                    tests = times + turns[scope[1]]
                    total += of(named["body"], tests - times) + of(named["condition"], tests)
                    total += tests * 1j
            elif kind == "conditional":
                branches = re.findall(r"%([\w.-]+)", line.partition("_computation")[2])
                total += max((of(x, times) for x in branches), key=abs) + times * 1j
            elif kind == "call":
                total += of(named["to_apply"], times)
            elif kind not in FREE and not kind.endswith("-done"):
                total += times
        return total

    found = of(re.search(r"^ENTRY %?([\w.-]+)", text, re.M)[1], 1)
    return found.real, found.imag
