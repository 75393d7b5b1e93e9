"""Advances many runs at once. `Engine.advance` calls a kernel, which `_choice.choose` has picked.

`Thompson.prepare` makes a `Sampler` of three parts, and Algorithm 1 is these calls. The first
column is `kernel="reference"`: `_reference.resample_if_due`, then `_reference.step`. The second is
the default on small MDPs such as `river_swim`, for epochs of over 4 steps: `Packed.advance`,
in which counts of outcomes stand in for the weights. Tests check that both take the same steps.

                                            a step at a time      an epoch at a time
    is a draw due?      `Sampler.due`       `InEpochs.due`        the same
    sample ρ ~ w(· | æ) `Sampler.resample`  `Members.draw`        `Counts.draw`
    follow π*_ρ         `Sampler.act`       `FollowPlan.action`   the same, once for each state
    the truth responds                      `Mdps.step`           `_packed._follow`
    update w(· | æ)                         `Members.learn`       `Counts.absorb`

An epoch at a time is plainest in `_counting`'s `Lookups`, which serves larger MDPs: it loops over
the steps, and counts their moves. `Packed` is that loop, for many runs in a few words.

Before any run, `Epochs.of` works out each H_t(ε_t), and `_planner.fixed_point` every member's V*,
so `TablePlan.action` looks π* up. On an MDP, a run's *world*, *place* and *filter* are its state.
"""
