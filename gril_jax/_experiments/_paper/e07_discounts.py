"""The discount's assumptions, broken

The regret theorem needs weights that are (a) positive and (b) decreasing, with (c) a sublinear
horizon. In this class an agent can take 0.6 at each step, or skip one for a lottery at the next,
which is worth 1 or 1.4. It is worth 1, so skipping loses 0.1 a step. After a finite lifetime
nothing matters, so it skips half of the time, and loses 1/15 a step. Under periodic weights it pays
to give up a light step for a heavy one. The paper says that regret might be linear under a power
discount; we report what is measured.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims


def run(quick: bool) -> claims.Finding:
    home = [1, 0, 0]  # the other states are a lost lottery and a won one
    transitions = [[[[0, 1 - p, p], home], [home, home], [home, home]] for p in (0.5, 0.7)]
    trade = gril.envs.mdps(np.array(transitions), np.array([[0, 0.6], [0, 0], [2, 2]]))
    discounts = {
        "exp_sqrt": gril.discounts.ExpSqrt(),
        "finite, breaks (a)": gril.discounts.Finite(100),
        "periodic, breaks (b)": gril.discounts.Periodic(gril.discounts.ExpSqrt(), [0.1, 1]),
        "power 2, breaks (c)": gril.discounts.Power(2),
    }
    steps = 10**4 if quick else 10**5
    figure, (ax,) = claims.panels(("step $t$", "regret"))
    rates = []
    for (label, discount), dashes in zip(discounts.items(), ["-", "-", "--", ":"], strict=True):
        result = gril.simulate(
            trade,
            gril.agents.Thompson(),
            discount=discount,
            steps=steps,
            truth=0,
            checkpoints=np.append(2 * np.geomspace(1, steps / 2, 40).round(), steps / 2),
        )
        claims.draw(ax, result["t"], claims.curve(result, "regret"), label, linestyle=dashes)
        regret = result["regret"][0, 0]
        late = (regret.sel(t=steps) - regret.sel(t=steps // 2)) / (steps / 2)
        rates.append(claims.over_runs(late.to_numpy()))
    ax.set(xscale="log", yscale="log", ylim=(0.01, None))
    what = "the regret per step in the second half"
    checks = [
        claims.below(f"exp_sqrt: {what}", rates[0], 0.001, "tends to 0"),
        claims.equal(f"finite: {what}", rates[1], 1 / 15),
        claims.equal(f"periodic: {what}", rates[2], 0.1),
        claims.observed(f"power: {what}", rates[3]),
    ]
    return claims.Finding(figure, checks)
