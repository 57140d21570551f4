"""What a product is: its labels, its types, where its operands come from, and its meaning in plain JAX."""
