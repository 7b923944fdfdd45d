"""Compiled models that JAX and PyTorch can differentiate and train."""
