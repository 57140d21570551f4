"""Short programs that use jax_splitk. Run one with `python -m examples.<name>`."""
