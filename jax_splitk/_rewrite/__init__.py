"""Finds the products of a whole function, and replaces or lists them."""
