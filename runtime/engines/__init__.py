"""The folded network, and the NumPy, Numba and GPU backends that run it."""
