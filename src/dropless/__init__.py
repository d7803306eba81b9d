"""Fast mixture-of-experts layers and training on PyTorch."""

__version__ = "0.1.0"
