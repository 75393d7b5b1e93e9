"""Advances many runs at once. `Engine.advance` calls a kernel, which `_loops.choose` has picked.

The plain kernel, `kernel="reference"`, calls `_reference.step`: act, step the truth, and update the
posterior. Every other takes the same steps with less work. A result's details name its kernels.

Take `Thompson()` on `river_swim`, on a CPU. As for most MDPs of a few states, `Members.specialised`
keeps the posterior as `Counts`, and Algorithm 1's loop is `_walks.Packed.advance`. Start there.

    the epoch's length     `discounts._discount.Epochs.of`, beforehand; read by `InEpochs.due`
    ρ's optimal policy     `planning._tabular._planner.TablePlanner`, beforehand, for every member
    draw ρ                 `agents._members.Counts.draw`, which applies Bayes' rule to the counts
    list ρ's actions       `TablePlan.action` in each state, since the rivers' plans have no ties
    act, and perceive      `_walks.Chain.step`, at each step
    update the counts      `agents._members.Counts.absorb`, in place of `Sampler.observe`
"""
