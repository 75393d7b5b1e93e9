"""The agents that Thompson sampling is compared with."""
