"""The kernels that take steps, and the driver that feeds them blocks of runs on the devices."""
