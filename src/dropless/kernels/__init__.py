"""The products of a mixture-of-experts layer, on three back ends: `reference`, `triton` and `hopper`."""
