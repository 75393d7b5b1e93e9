"""What a kernel steps: the protocol of a model, and the tables of each form."""
