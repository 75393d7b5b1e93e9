"""Advances many runs at once. `Engine.advance` calls a kernel, which `_choice.choose` has picked.

`_reference.step` is one step as the paper has it, and every other kernel takes the same steps with
less work. A CPU runs `_packed.Packed.advance` for `Thompson` on small MDPs such as `river_swim`,
unless a trace or a metric must see each step. Each turn of that loop is Algorithm 1:

    is a draw due?        `Sampler.due`       asks the schedule, `InEpochs.due`
    sample ρ ~ w(· | æ)   `Sampler.resample`  asks the belief, `Counts.draw`: Bayes' rule is there
    follow π*_ρ           `Sampler.act`       asks the use, `FollowPlan.action`, in each state
    the truth responds    `_packed._follow`   at each step
    then update w(· | æ)  `Sampler.absorb`    adds to the belief's counts, `Counts.absorb`

Before any run, `Epochs.of` works out each H_t(ε_t), and `TablePlanner` every member's π*. A kernel
gets both as tables, by `windows`. On an MDP, a run's *world*, *place* and *filter* are its state.
"""
