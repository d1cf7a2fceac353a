"""Handing a module to JAX, and running it on XLA devices. Private."""
