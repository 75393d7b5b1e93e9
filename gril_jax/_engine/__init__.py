"""Advances many runs at once. `Engine.advance` calls a kernel, which `_loops.choose` has picked.

The plain kernel, `kernel="reference"`, calls `_reference.step`: act, step the truth, and update the
posterior. Every other takes the same steps with less work. A result's details name its kernels.

Take `river_swim` on a CPU. `Thompson.prepare` gives a `Sampler(Members, InEpochs, FollowPlan)`, and
`Members.specialised` keeps its posterior as `Counts`. The loop is `_walks.Packed.advance`:

    the epoch's length     `discounts._discount.Epochs.of`, beforehand; read by `InEpochs.due`
    ρ's optimal policy     `planning._tabular._planner.TablePlanner`, beforehand, for every member
    draw ρ                 `agents._members.Counts.draw`, which applies Bayes' rule to the counts
    act as ρ would         `_walks._action_table` lists each state's action; `Chain.of` applies it
    the truth responds     `_walks.Chain.step`, at each step
    update the counts      `agents._members.Counts.absorb`, in place of `Sampler.observe`
"""
