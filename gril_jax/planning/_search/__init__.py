"""Planning from one run's posterior."""
