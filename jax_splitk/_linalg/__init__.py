"""What is behind `jax_splitk.linalg`: kernels, then sharding, then the primitive, then the solvers."""
