"""Apple GPU kernels, with the arguments of the engine's reference ops. Internal to Quickset."""

from .attention import attention, attention_fits
from .blocks import BlockMatrix
from .recurrent import convolve, convolve_fits, fold, fold_fits, recur, recur_fits
from .sampling import perturb, top, top_fits
