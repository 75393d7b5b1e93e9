"""Thompson sampling on eight POMDPs of 400 states: 256 runs of 2,000 steps, up to a summary.

A boat on a 20 × 20 torus looks for a harbour, and is put anywhere once it has found it. It sees
only which of 25 regions it is in, and the members differ in their currents.

It exits with 1 if that takes over three minutes, or 3 GB.
"""

import resource
import sys
import time
from collections import Counter

began = time.perf_counter()

import numpy as np  # noqa: E402

import gril_jax as gril  # noqa: E402

SIDE, REGION = 20, 4
MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]
CURRENTS = [(move, strength) for move in MOVES for strength in (0.1, 0.2)]
HARBOUR, LANDINGS = 9 * SIDE + 10, range(7, SIDE**2, 31)


def moved(state, by):
    return (state // SIDE + by[0]) % SIDE * SIDE + (state + by[1]) % SIDE


def transitions():
    for member, (current, strength) in enumerate(CURRENTS):
        for state, action in np.ndindex(SIDE**2, len(MOVES)):
            sailed = moved(state, MOVES[action])
            law = Counter({state: 0.1, sailed: 0.9 - strength})
            law[moved(sailed, current)] += strength
            if state == HARBOUR:
                law = dict.fromkeys(LANDINGS, 1 / len(LANDINGS))
            yield from ([member, state, action, after, p] for after, p in law.items())


def region(state):
    return state // SIDE // REGION * (SIDE // REGION) + state % SIDE // REGION


observations = [[-1, -1, state, region(state), 1] for state in range(SIDE**2)]
seas = gril.envs.pomdps(list(transitions()), observations, [[-1, HARBOUR, -1, -1, -1, 1]])
agent, discount = gril.agents.Thompson(), gril.discounts.Geometric(0.95)
result = gril.simulate(seas, agent, discount=discount, steps=2000, runs=256)
print(gril.summarise(result).query("t == 2000").to_string(index=False))
seconds = time.perf_counter() - began
gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
print(f"{seconds:.0f} s, {gigabytes:.2f} GB")
sys.exit(seconds > 180 or gigabytes > 3)
