"""How runs are advanced: the plain reference, and faster kernels that take the same steps."""
