"""Plan for POMDPs: one search for bounds, and what is made of them for plans and for regret."""
