"""Models with Kronecker-structured covariance: space-time GLMMs and the matrix normal MLE.

The parts load on first use, so that light commands start at once.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from kronfit import datasets as datasets
    from kronfit import kernels as kernels
    from kronfit import plots as plots
    from kronfit.errors import ConvergenceError as ConvergenceError
    from kronfit.errors import InputError as InputError
    from kronfit.errors import KronfitError as KronfitError
    from kronfit.errors import MissingExtraError as MissingExtraError
    from kronfit.errors import TooLargeError as TooLargeError
    from kronfit.glmm.api import glmm as glmm
    from kronfit.glmm.api import simulate as simulate
    from kronfit.glmm.compare import compare as compare
    from kronfit.glmm.fit import Fit as Fit
    from kronfit.glmm.hurdle import HurdleFit as HurdleFit
    from kronfit.glmm.separability import add_separable_term as add_separable_term
    from kronfit.glmm.separability import check_separability as check_separability
    from kronfit.glmm.structure import NotEstimableError as NotEstimableError
    from kronfit.glmm.validate import cross_validate as cross_validate
    from kronfit.io.archive import load as load
    from kronfit.io.arrays import read_array as read_array
    from kronfit.io.neighbours import read_neighbours as read_neighbours
    from kronfit.io.output import write_table as write_table
    from kronfit.io.tables import read_table as read_table
    from kronfit.linalg.kronecker import Kronecker as Kronecker
    from kronfit.matrix.api import diagnose as diagnose
    from kronfit.matrix.api import mle as mle
    from kronfit.matrix.core import core_shrinkage as core_shrinkage
    from kronfit.matrix.diagnosis import Diagnosis as Diagnosis
    from kronfit.matrix.estimate import Estimate as Estimate
    from kronfit.matrix.hypothesis.factor import test_factor as test_factor
    from kronfit.matrix.hypothesis.power import Power as Power
    from kronfit.matrix.hypothesis.power import power as power
    from kronfit.matrix.hypothesis.power import samples_for_power as samples_for_power
    from kronfit.matrix.hypothesis.separability import (
        separability_departure as separability_departure,
    )
    from kronfit.matrix.hypothesis.separability import test_separability as test_separability
    from kronfit.matrix.hypothesis.square import test_square as test_square
    from kronfit.matrix.hypothesis.subsets import NoTestError as NoTestError
    from kronfit.matrix.likelihood import log_likelihood as log_likelihood
    from kronfit.matrix.likelihood import profile_log_likelihood as profile_log_likelihood
    from kronfit.matrix.means import ConstantAlong as ConstantAlong
    from kronfit.matrix.means import Groups as Groups
    from kronfit.matrix.means import Regression as Regression
    from kronfit.matrix.plan import plan as plan
    from kronfit.matrix.thresholds import generic_verdict as generic_verdict
    from kronfit.matrix.thresholds import sample_size as sample_size
    from kronfit.matrix.verdict import MLEError as MLEError
    from kronfit.matrix.verdict import Verdict as Verdict
    from kronfit.matrix.witness import Witness as Witness
    from kronfit.results import TestResult as TestResult

# Module -> the public names that it defines.
_EXPORTS = {
    "errors": [
        "ConvergenceError",
        "InputError",
        "KronfitError",
        "TooLargeError",
        "MissingExtraError",
    ],
    "glmm.api": ["glmm", "simulate"],
    "glmm.compare": ["compare"],
    "glmm.fit": ["Fit"],
    "glmm.hurdle": ["HurdleFit"],
    "glmm.separability": ["add_separable_term", "check_separability"],
    "glmm.structure": ["NotEstimableError"],
    "glmm.validate": ["cross_validate"],
    "io.archive": ["load"],
    "io.arrays": ["read_array"],
    "io.neighbours": ["read_neighbours"],
    "io.output": ["write_table"],
    "io.tables": ["read_table"],
    "linalg.kronecker": ["Kronecker"],
    "matrix.api": ["diagnose", "mle"],
    "matrix.core": ["core_shrinkage"],
    "matrix.diagnosis": ["Diagnosis"],
    "matrix.estimate": ["Estimate"],
    "matrix.hypothesis.factor": ["test_factor"],
    "matrix.hypothesis.power": ["Power", "power", "samples_for_power"],
    "matrix.hypothesis.separability": ["separability_departure", "test_separability"],
    "matrix.hypothesis.square": ["test_square"],
    "matrix.hypothesis.subsets": ["NoTestError"],
    "matrix.likelihood": ["log_likelihood", "profile_log_likelihood"],
    "matrix.means": ["ConstantAlong", "Groups", "Regression"],
    "matrix.plan": ["plan"],
    "matrix.thresholds": ["generic_verdict", "sample_size"],
    "matrix.verdict": ["MLEError", "Verdict"],
    "matrix.witness": ["Witness"],
    "results": ["TestResult"],
}
_SUBMODULES = ["datasets", "kernels", "plots"]
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted([*_HOME, *_SUBMODULES])


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"kronfit.{name}")
        if name not in _HOME:
            raise AttributeError(f"module 'kronfit' has no attribute {name!r}")
        return getattr(import_module(f"kronfit.{_HOME[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage kronfit.glmm must not hide the function of the same name.
        if not (name in _HOME and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*__all__, "__version__"]


sys.modules[__name__].__class__ = _Package
