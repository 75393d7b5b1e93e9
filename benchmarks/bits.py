"""Writes the numbers that decide environments' outcomes, without end, for a battery of tests.

    python benchmarks/bits.py RUNS | dieharder -g 200 -a -k 2 -Y 1

Each step gives one number of each of so many runs, a power of 2. With 1 they are one run's, along
its steps. With 1048576 neighbours are different runs at one step.
"""

import signal
import sys

import jax
import numpy as np

from gril_jax._fast._random import bits, noise_for, streams

signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that it ends quietly with its reader
jax.config.update("jax_enable_x64", True)
runs = int(sys.argv[1])
own, steps = streams(0, np.array([0]), np.arange(runs)), np.arange(max(2**20 // runs, 1))
numbers = jax.jit(jax.vmap(lambda t: bits(noise_for(own, t))))
while True:
    sys.stdout.buffer.write(np.asarray(numbers(steps)).data)
    steps += len(steps)
