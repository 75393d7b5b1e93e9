"""An agent that stops exploring

The paper asks whether any agent is strongly asymptotically optimal in general environments. Cohen,
Catt and Hutter (2019) answered with Inq, which explores as often as it expects to learn. In the
unlocking class, with the truth that never unlocks, every α is a loss. A finite run cannot show that
an agent's last α has come, and our Inq has a limited depth, so this reports counts and no verdict.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims


def run(quick: bool) -> claims.Finding:
    agents = {"Thompson sampling": gril.agents.Thompson(), "Inq": gril.agents.Inq(depth=3)}
    steps = 100 if quick else 400
    result = gril.simulate(
        gril.envs.unlocking(),
        agents,
        discount=gril.discounts.Geometric(0.9),
        steps=steps,
        runs=32 if quick else 64,
        truth=0,
        checkpoints=np.append(np.geomspace(1, steps, 30).round(), steps // 10),
        metrics=["pulls"],
    )
    figure, (left, right) = claims.panels(("step $t$", "α so far"), ("step $t$", "regret"))
    checks = []
    for i, label in enumerate(agents):
        alphas = result["pulls"].sel(agent=label).isel(truth=0, action=0)
        claims.draw(left, result["t"], claims.over_runs(alphas.to_numpy()), label)
        claims.draw(right, result["t"], claims.curve(result, "regret", i), label)
        late = (alphas.sel(t=steps) - alphas.sel(t=steps // 10)).to_numpy()
        what = f"{label}: α from step {steps // 10:,} to {steps:,}"
        checks.append(claims.observed(what, claims.over_runs(late), ["never ends", "ends"][i]))
    for ax in (left, right):
        ax.set(xscale="log")
    return claims.Finding(figure, checks)
