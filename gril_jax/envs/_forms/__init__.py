"""Members as stacked tensors: MDPs, machines and POMDPs."""
