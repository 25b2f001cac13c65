from . import datasets as datasets
from . import kernels as kernels
from . import plots as plots
from .errors import ConvergenceError as ConvergenceError
from .errors import FitWarning as FitWarning
from .errors import InputError as InputError
from .errors import KronfitError as KronfitError
from .errors import MissingExtraError as MissingExtraError
from .errors import NotEstimableError as NotEstimableError
from .errors import TooLargeError as TooLargeError
from .io.archive import load as load
from .io.arrays import read_array as read_array
from .io.neighbours import read_neighbours as read_neighbours
from .io.output import write_table as write_table
from .io.tables import read_table as read_table
from .linalg.kronecker import Kronecker as Kronecker
from .matrix.api import diagnose as diagnose
from .matrix.api import mle as mle
from .matrix.core import core_shrinkage as core_shrinkage
from .matrix.existence.witness import Witness as Witness
from .matrix.general.likelihood import log_likelihood as log_likelihood
from .matrix.general.likelihood import profile_log_likelihood as profile_log_likelihood
from .matrix.general.structures import Structure as Structure
from .matrix.hypothesis.factor import test_factor as test_factor
from .matrix.hypothesis.groups import test_equal as test_equal
from .matrix.hypothesis.groups import test_mean as test_mean
from .matrix.hypothesis.power import Power as Power
from .matrix.hypothesis.power import power as power
from .matrix.hypothesis.power import samples_for_power as samples_for_power
from .matrix.hypothesis.separability import (
    separability_departure as separability_departure,
)
from .matrix.hypothesis.separability import test_separability as test_separability
from .matrix.hypothesis.square import test_square as test_square
from .matrix.hypothesis.subsets import NoTestError as NoTestError
from .matrix.plain_iteration import FlipFlop as FlipFlop
from .matrix.plain_iteration import flipflop as flipflop
from .matrix.results.diagnosis import Diagnosis as Diagnosis
from .matrix.results.estimate import Estimate as Estimate
from .matrix.samples.means import ConstantAlong as ConstantAlong
from .matrix.samples.means import Groups as Groups
from .matrix.samples.means import Regression as Regression
from .matrix.theory.plan import plan as plan
from .matrix.theory.thresholds import generic_verdict as generic_verdict
from .matrix.theory.thresholds import sample_size as sample_size
from .matrix.theory.verdict import MLEError as MLEError
from .matrix.theory.verdict import Verdict as Verdict
from .results import TestResult as TestResult
from .spacetime.api import glmm as glmm
from .spacetime.api import simulate as simulate
from .spacetime.assessment.compare import compare as compare
from .spacetime.assessment.separability import add_separable_term as add_separable_term
from .spacetime.assessment.separability import check_separability as check_separability
from .spacetime.assessment.validate import cross_validate as cross_validate
from .spacetime.results.fit import Fit as Fit
from .spacetime.results.hurdle import HurdleFit as HurdleFit

__version__: str
