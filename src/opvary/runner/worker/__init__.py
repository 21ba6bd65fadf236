"""The worker: the one process that imports ttnn and kernels, and holds the device."""
