"""Loading and launching kernels, and the registry of the code that this process has loaded."""
