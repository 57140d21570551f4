"""The primitive, and its rule for each of JAX's transforms."""
