"""A queue of 10,000 states and 200 arrival rates, from its model to a summary.

It exits with 1 if that takes over two minutes, or 2 GB.
"""

import resource
import sys
import time

began = time.perf_counter()

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402

import gril_jax as gril  # noqa: E402

STATES = 10_000


def queue(rate):
    waiting, serve = jnp.arange(STATES)[:, None, None], jnp.array([0.3, 0.6])[None, :, None]
    fewer, more = serve * (1 - rate), (1 - serve) * rate
    return gril.functional.Mdp(
        probs=jnp.concatenate([fewer, 1 - fewer - more, more], axis=-1),
        next_state=jnp.clip(waiting + jnp.array([[[-1, 0, 1]]]), 0, STATES - 1),
        reward=-0.1 * waiting - jnp.array([0, 2.0])[None, :, None],
    )


queues = gril.envs.from_model(queue, np.linspace(0.1, 0.5, 200))
discount = gril.discounts.Geometric(float(sys.argv[1]) if sys.argv[1:] else 0.95)
result = gril.simulate(queues, gril.agents.Thompson(), discount=discount, steps=10_000, truth=150)
print(gril.summarise(result).query("metric == 'regret' and t == 10_000").to_string(index=False))
seconds = time.perf_counter() - began
gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
print(f"{seconds:.0f} s, {gigabytes:.2f} GB")
sys.exit(seconds > 120 or gigabytes > 2)
