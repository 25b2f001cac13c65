"""c' G c for each new row, where c is its prior covariance with the fitted cells.

A grid for prediction repeats its sites, usually once for each year. Each term's part of c is then a
sum of pieces, one for each fitted year, that depend on the site alone, with weights that depend on
the year alone. So the products with G are made once for each site, and not for each row.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul
from kronfit.spacetime.fields.grid import Field
from kronfit.spacetime.fields.targets import Target, ascending_rows, blocks, cross_matrix, grouped

MOST_PIECES = 80
Pairs = Sequence[tuple[Field, Target]]


class Piece(NamedTuple):
    """Some of the fitted `cells` in a sum of `terms`, and their weight in each new row."""

    terms: list[int]
    cells: Array
    weights: Array


def explained_variance(pairs: Pairs, first: Array, inverse: Array) -> Array:
    """`first` has one fitted row for each cell of G, which is `inverse`."""
    site = max((index for _, target in pairs for index in target.index), key=np.max)
    _, example, site = np.unique(site, return_index=True, return_inverse=True)
    spatial = [
        [j for j, index in enumerate(target.index) if np.array_equal(index[example][site], index)]
        for _, target in pairs
    ]
    repeated = len(site) > len(example) * sum(map(np.any, spatial))
    pieces = _pieces(pairs, spatial, first) if repeated else None
    result = np.zeros(len(site))
    if pieces is None:
        for part in blocks(len(site), len(first)):
            cross = np.sum([cross_matrix(f, t.take(part), first) for f, t in pairs], axis=0)
            result[part] = np.einsum("ij,ij->i", matmul(cross, inverse), cross)
        return result

    forms: dict[tuple[int, int], list[Array]] = {}
    plans = [_plan(pieces, k, inverse) for k in range(len(pieces))]
    for part in blocks(len(example), 4 * len(first)):
        terms = [
            _by_site(*pair, axes, example[part], first)
            for pair, axes in zip(pairs, spatial, strict=True)
        ]
        parts = [
            reduce(np.add, (ascending_rows(terms[k], piece.cells) for k in piece.terms))
            for piece in pieces
        ]
        for k, (partners, block) in enumerate(plans):
            product = matmul(parts[k].T, block.T).T  # in the same order as the parts
            for j, where in partners.items():
                form = np.einsum("cs,cs->s", ascending_rows(product, where), parts[j])
                forms.setdefault((k, j), []).append(form)
    for (k, j), own in forms.items():
        result += (1 + (j > k)) * pieces[k].weights * pieces[j].weights * np.concatenate(own)[site]
    return result


def _pieces(pairs: Pairs, spatial: Sequence[Sequence[int]], first: Array) -> list[Piece] | None:
    """The largest first, or None if they are many. Those with no weight are left out, and those
    that differ only in their term are one."""
    pieces: list[Piece] = []
    for k, ((field, target), axes) in enumerate(zip(pairs, spatial, strict=True)):
        others = [(j, d) for j, d in enumerate(field.grid.dimensions) if j not in axes]
        keys = np.array([0 * first, *(d.index[first] for _, d in others)])
        _, example, code = np.unique(keys, axis=1, return_index=True, return_inverse=True)
        if len(pieces) + len(example) > MOST_PIECES:
            return None
        weights = np.tile(target.multiplier.astype(float), (len(example), 1))
        for j, d in others:
            weights *= d.at_rows(target.cross(field, j), first[example]).T[:, target.index[j]]
        members = grouped(code.ravel(), len(example))
        for own in zip(members, weights, strict=True):
            if twin := next((p for p in pieces if all(map(np.array_equal, p[1:], own))), None):
                twin.terms.append(k)
            elif own[1].any():
                pieces.append(Piece([k], *own))
    return sorted(pieces, key=lambda piece: -len(piece.cells))


def _plan(pieces: Sequence[Piece], k: int, inverse: Array) -> tuple[dict[int, Array], Array]:
    """The block of G between piece k and the later ones that share a row with it, and where each
    of those lies in it."""
    own = pieces[k]
    partners = [j for j in range(k, len(pieces)) if (own.weights * pieces[j].weights).any()]
    cells = np.unique(np.concatenate([own.cells, *(pieces[j].cells for j in partners)]))
    places = {j: np.searchsorted(cells, pieces[j].cells) for j in partners}
    return places, ascending_rows(ascending_rows(inverse, own.cells).T, cells)


def _by_site(
    field: Field, target: Target, axes: Sequence[int], sites: Array, first: Array
) -> Array:
    """The variance times the factors along `axes`, as (fitted cells, sites)."""
    grid = field.grid
    parts = [field.variance * (np.ones(1) if grid.multiplier is None else grid.multiplier[first])]
    for j in (j for j in axes if grid.dimensions[j].source is not None):
        cross = target.cross(field, j)[target.index[j][sites]]
        parts.append(grid.dimensions[j].at_rows(cross, first))
    return np.broadcast_to(reduce(np.multiply, parts), (len(sites), len(first))).T
