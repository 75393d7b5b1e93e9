"""Any member of any class as a Gymnasium environment, and the exact regret of an agent in it.

Importing this registers `gril_jax/Member-v0`.
"""

from gril_jax._core._errors import needs_extra

with needs_extra("gymnasium", "gril_jax.gym"):
    import gymnasium

from gril_jax.gym._member import MemberEnv, RecordRegret

__all__ = ["MemberEnv", "RecordRegret"]

gymnasium.register("gril_jax/Member-v0", entry_point="gril_jax.gym:MemberEnv")
