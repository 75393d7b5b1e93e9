"""Advances many runs at once. `Engine.advance` calls a kernel, which `_loops.choose` has picked.

`_reference` is the plain kernel: its `step` acts, steps the truth, and updates `Members`, the
posterior. Every other kernel takes the same steps with less work, and is tested for that.

Take `Thompson()` on `river_swim`, on a CPU, with the standard metrics. As for most MDPs of a few
states, the posterior is kept as `Counts`, and the kernel is `_walks.Packed`. In Algorithm 1:

    the epoch's length    `discounts._discount.Epochs.of`, beforehand; read by `InEpochs.due`
    ρ's optimal policy    `planning._tabular._planner.TablePlanner`, beforehand, for every member
    draw ρ                `agents._members.Counts.draw`, which applies Bayes' rule to the counts
    list ρ's actions      `agents._uses.FollowPlan.action` in each state, or `choices` among ties
    act, and perceive     `_walks.Chain.step`, at each step
    learn                 `agents._members.Counts.absorb` adds the outcomes to the counts
"""
