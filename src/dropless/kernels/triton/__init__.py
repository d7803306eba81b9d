"""Triton kernels, for every GPU. Importing a module of this package imports Triton."""
