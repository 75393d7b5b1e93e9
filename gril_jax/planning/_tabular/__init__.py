"""Planning where the state is known: MDPs and machines."""
