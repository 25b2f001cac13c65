"""Correlation functions. A kernel with given parameters yields its matrix on given coordinates:

>>> Exponential(range=3.0).matrix([[0, 0], [2, 0]])[0, 1].round(4)
np.float64(0.5134)

Each class also goes by its name in formulas, such as `exponential`.
"""

from kronfit.kernels.areal import BYM2, ICAR, Leroux
from kronfit.kernels.base import Chain, Kernel, Stationary
from kronfit.kernels.labelled import IID, CompoundSymmetric, Factors, Known, Unstructured
from kronfit.kernels.parameter import Between, Parameter, Positive, Real
from kronfit.kernels.radial import Exponential, Gaussian, Matern
from kronfit.kernels.smooth import Smooth
from kronfit.kernels.temporal import AR1, Periodic
from kronfit.kernels.walk import RW1, RW2

exponential, matern, gaussian = Exponential, Matern, Gaussian
ar1, rw1, rw2, periodic, s = AR1, RW1, RW2, Periodic, Smooth
iid, cs, unstructured, factors, known = IID, CompoundSymmetric, Unstructured, Factors, Known
leroux, icar, bym2 = Leroux, ICAR, BYM2

_BUILT_IN: tuple[type[Kernel], ...] = (
    *(exponential, matern, gaussian, ar1, rw1, rw2, periodic, s),
    *(iid, cs, unstructured, factors, known, leroux, icar, bym2),
)
KERNELS = {kernel.name: kernel for kernel in _BUILT_IN}
