"""The CPU backend that Numba compiles. It is imported only if Numba is installed."""
