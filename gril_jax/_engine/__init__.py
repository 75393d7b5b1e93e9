"""The driver, which feeds windows of steps and blocks of runs to a kernel on the devices."""
