"""Advances many runs at once. `Engine.advance` calls a kernel, which `_loops.choose` has picked.

Read `agents._sampler.Sampler` and `_reference` first: they are Algorithm 1 as it is written, and
`kernel="reference"` runs just those. Every other kernel takes the same steps with less work.

On a CPU, `river_swim` gets `_walks.Packed.advance`, with the posterior kept as `Counts`. That takes
a small MDP, epochs of over 4 steps, and metrics that work from counts; see `_loops._for_cpu`.

    the epoch's length     `discounts._discount.Epochs.of`, beforehand; read by `InEpochs`
    ρ's optimal policy     `planning._tabular._planner.TablePlanner`, beforehand, for every member
    draw ρ                 `agents._members.Counts.draw`, which applies Bayes' rule to the counts
    act as ρ would         `FollowPlan.action` gives each state's action, and `Chain.of` applies it
    the truth responds     `_walks.Chain.step`, at each step
    update the counts      `agents._members.Counts.absorb`, in place of `Sampler.observe`
"""
