"""Algebra on a quadratic model of the objective. A curvature is minus a Hessian."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.symmetric import cholesky_or_none, root
from kronfit.spacetime.search.objective import Settings


def _positive(matrix: Array) -> Array:
    """A near matrix that is safe to solve with, judged after scaling to a unit diagonal."""
    scale = np.sqrt(np.maximum(np.abs(matrix.diagonal()), 1e-200))
    unit = np.clip(np.nan_to_num(matrix / scale / scale[:, None]), -10, 10)
    if (lower := cholesky_or_none(unit)) is not None and lower.diagonal().min(initial=1) > 1e-3:
        return unit * scale * scale[:, None]
    values, vectors = np.linalg.eigh(unit)
    return (vectors * np.maximum(np.abs(values), 1e-10)) @ vectors.T * scale * scale[:, None]


def refined(given: Array, secants: Sequence[tuple[Array, Array]] = ()) -> Array:
    """Positive definite, and updated by BFGS. A secant is a step, and the part of the gradient's
    fall over it that the curvature there did not foresee (Dennis, Gay and Welsch 1981)."""
    curvature = _positive(given)
    for s, unforeseen in secants:
        y = given @ s + unforeseen
        if s @ y > 1e-3 * (s @ (image := curvature @ s)):
            curvature += np.outer(y, y) / (s @ y) - np.outer(image, image) / (s @ image)
    return _positive(curvature) if secants else curvature


def boxed_step(curvature: Array, gradient: Array, low: Array, high: Array) -> Array:
    """Climb the model from 0, holding each coordinate once it meets the box."""
    scale = np.sqrt(curvature.diagonal())
    unit = curvature / scale / scale[:, None]
    step = np.zeros_like(gradient)
    free = ~(((low >= 0) & (gradient <= 0)) | ((high <= 0) & (gradient >= 0)))
    while free.any():
        move = np.zeros_like(step)
        slope = (gradient - curvature @ step) / scale
        move[free] = np.linalg.solve(unit[np.ix_(free, free)], slope[free]) / scale[free]
        room = np.full(len(step), np.inf)
        np.divide(np.where(move > 0, high, low) - step, move, out=room, where=move != 0)
        first = room.argmin()
        step += min(max(room[first], 0.0), 1.0) * move
        if room[first] >= 1:
            break
        free[first] = False
    return step


class Peak(NamedTuple):
    """`saddle` is a direction in which the objective curves up, if there is one."""

    covariance: Array
    undetermined: Array
    saddle: Array | None


def examine(curvature: Array, p: int, at_bound: Array, settings: Settings) -> Peak:
    """Invert what is firm. The first p coordinates are coefficients, which always are."""
    loose = at_bound | (np.abs(curvature.diagonal()) < settings.flat)
    loose[:p] = False
    inside = np.flatnonzero(~loose)
    block, covariance = curvature[np.ix_(inside, inside)], np.zeros_like(curvature)
    values, vectors = np.linalg.eigh(block[:p, :p])
    saddle = np.zeros(len(loose))
    if p and values[0] <= 0:
        saddle[:p] = vectors[:, 0]
        return Peak(covariance, loose, saddle)
    # Flat directions are judged among the parameters, with the coefficients profiled out.
    given = (vectors / values) @ vectors.T
    values, vectors = np.linalg.eigh(block[p:, p:] - block[p:, :p] @ given @ block[:p, p:])
    directions, firm = (
        np.vstack([-given @ block[:p, p:] @ vectors, vectors]),
        values >= settings.flat,
    )
    half = directions[:, firm] / np.sqrt(values[firm])
    covariance[np.ix_(inside, inside)] = half @ half.T
    covariance[:p, :p] += given
    loose[inside[p:]] = (vectors[:, ~firm] ** 2).sum(axis=1) > 0.01
    if not len(values) or values[0] > -settings.saddle:
        return Peak(covariance, loose, None)
    saddle[inside] = directions[:, 0]
    return Peak(covariance, loose, saddle)


def covariance_root(covariance: Array) -> Array:
    """A square root, accurate in each row whatever the sizes of the others."""
    scale = np.sqrt(covariance.diagonal())
    if not scale.any():
        return covariance[:, :0]
    unit = np.where(scale > 0, scale, 1.0)
    return root(covariance / unit / unit[:, None]) * scale[:, None]


def dependent(information: Array) -> Array:
    """The coordinates that take part in an exact linear dependence, if there is one."""
    if not len(information) or not (information.diagonal() > 0).all():
        return np.zeros(0, int)
    scale = np.sqrt(information.diagonal())
    values, vectors = np.linalg.eigh(information / scale / scale[:, None])
    return np.flatnonzero((np.abs(vectors[:, 0]) > 0.01) & (abs(values[0]) < 1e-10))
