"""Casts to 8 bits, and the products of linear layers and experts on what they make."""
