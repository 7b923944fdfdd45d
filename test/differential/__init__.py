"""Compares the plain and the tuned lowering with XLA and NumPy, on random programs and layers."""
