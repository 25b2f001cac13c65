"""The Laplace approximation: a normal law at the posterior mode (Tierney and Kadane 1986).

    L = loglik(eta) - a'f / 2 - logdet(I + K W) / 2,  s = -diag(V) (dW / deta) / 2

It is TMB's objective (Kristensen et al. 2016), with the derivatives written out.
"""

from kronfit.arrays import Array
from kronfit.linalg.blas import inner, weighted_gram
from kronfit.spacetime.estimation.approximation import Approximation, Evaluation, Guess, Normal
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.estimation.mode import Mode, find_mode, shifted_mode


class Laplace(Approximation):
    name = "laplace"

    def approximate(self, problem: Conditional, guess: Guess, tolerance: float) -> Normal:
        return self._at(problem, find_mode(problem, guess.eta, tolerance))

    def _beside(self, problem: Conditional, near: Evaluation, shift: Array) -> Normal:
        assert near.anchor is not None
        return self._at(problem, shifted_mode(problem, near.eta + shift, near.anchor + shift))

    def _own_curvature(self, problem: Conditional, point: Evaluation) -> tuple[Array, Array]:
        step, v = 1e-5 * self.model.unit, point.variances
        slope, ahead = (problem.slopes(point.eta + h).weight_slope for h in (0.0, step))
        by_row = v * ((ahead - slope) / step - v * slope**2) / 2 + slope * point.shift
        return weighted_gram(point.tangent[: self.p], by_row), slope

    def _at(self, problem: Conditional, mode: Mode) -> Normal:
        f, a, slopes, anchor, posterior, slack = mode
        sweep = posterior.sweep(len(self.model.parameters))
        # To first order, the log-determinant at the mode's own weights.
        logdet = posterior.logdet() + inner(sweep.variances, slopes.weight - posterior.weights)
        value = problem.log_joint(f, a) + problem.log_constants.sum() - 0.5 * logdet
        by_family = {
            slot: (own.log_density - 0.5 * sweep.variances * own.weight, own.score)
            for slot, own in problem.sensitivities(problem.fixed + f).items()
        }
        normal = Normal(f, a, posterior, sweep, value, slack, by_family, anchor)
        if self.model.family.quadratic:
            return normal
        by_centre = -0.5 * sweep.variances * slopes.weight_slope
        return normal._replace(by_centre=by_centre, residual=slopes.score - a)
