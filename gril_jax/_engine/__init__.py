"""Advances many runs at once, by a kernel that `_loops.choose` picks and that each result names.

`_reference` is the plain kernel. Every other one takes the same steps with less work, and is tested
for that. On a CPU, Thompson sampling on MDPs of a few states gets `_walks.Packed`:

    The paper's Algorithm 1     With kernel="reference"       In `Packed.advance`
    the epoch's length H_t(ε)   `InEpochs.due`                the same; see `Epochs.of`
    draw ρ from the posterior   `Members.draw`                `Counts.draw`
    act optimally for ρ         `FollowPlan.action`           the same, once for every state
    the environment responds    `Mdps.step`                   `step`, in `_packed_walk`
    update the posterior        `Members.learn`, each step    `Counts.absorb`, after the walk
"""
