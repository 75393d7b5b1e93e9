"""Advances many runs at once. `Engine.advance` calls a kernel, which `_choice.choose` has picked.

`_reference.step` is one step as the paper has it, and every other kernel takes the same steps with
less work. For `Thompson` on a small MDP such as `river_swim`, a CPU runs `_packed.Packed.advance`.
That loop is Algorithm 1, and it calls the methods of `agents._sampler.Sampler`:

    Algorithm 1             the sampler's   which asks its part
    for H_t(ε_t) steps      `due`           the schedule, `_schedules.InEpochs`
    sample ρ ~ w(· | æ)     `resample`      the belief, `_members.Counts.draw`
    follow π*_ρ             `act`           the use, `_uses.FollowPlan.action`
    update w(· | æ)         `absorb`        the belief, `_members.Counts.absorb`

The horizons (`discounts._discount.Epochs.of`) and every member's π* (`planning._tabular._planner`)
are worked out before any run.
"""
