"""Training in 8 bits."""

from dropless.kernels.float8.mx import to_mxfp8
from dropless.precision.conversion import convert
from dropless.precision.modules import weights_unchanged

__all__ = ["convert", "to_mxfp8", "weights_unchanged"]
