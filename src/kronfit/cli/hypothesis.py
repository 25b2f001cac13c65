"""`kronfit test`."""

from pathlib import Path
from typing import Any, Literal

from kronfit.cli import options
from kronfit.cli.options import (
    FILES,
    SAMPLES,
    Files,
    Json,
    SampleOptions,
    Seed,
    Simulations,
    Workers,
    given,
)
from kronfit.cli.printing import show
from kronfit.errors import InputError


def _samples(path: str, samples: SampleOptions, files: Files) -> Any:
    from kronfit.matrix.samples.source import read_samples

    Y, layout = samples.read(path, files)
    return read_samples(Y, **layout)


def factor(
    data: str,
    /,
    *,
    axis: str,
    null: str = "identity",
    alternative: Literal["unstructured", "diagonal", "cs", "ar1"] = "unstructured",
    mean: Literal["free", "zero"] = "free",
    method: Literal["auto", "chi2"] = "auto",
    simulations: Simulations = None,
    seed: Seed = 0,
    workers: Workers = None,
    json: Json = False,
    samples: SampleOptions = SAMPLES,
    files: Files = FILES,
) -> None:
    """Test whether one axis's covariance has a simpler structure.

    Parameters
    ----------
    data
        Samples, as for kronfit mle.
    axis
        1 for rows, 2 for columns, or the name of an axis.
    null
        identity, diagonal, cs, ar1, or a file that holds a matrix.
    alternative
        The larger model to test against.
    mean
        One mean for each entry, or none.
    method
        auto simulates the null law. chi2 holds only in large samples.
    """
    from kronfit.matrix.hypothesis.factor import test_factor

    result = test_factor(
        _samples(data, samples, files),
        options.axis(axis),
        files.array(null, main=False) if Path(null).suffix else null,
        alternative=alternative,
        mean=mean,
        method=method,
        **given(simulations=simulations, rng=seed, workers=workers),
    )
    show(result, as_json=json)


def separability(
    data: str,
    /,
    *,
    method: str | None = None,
    term: str | None = None,
    components: str | None = None,
    mean: Literal["free", "zero"] | None = None,
    simulations: Simulations = None,
    seed: Seed = 0,
    workers: Workers = None,
    json: Json = False,
    samples: SampleOptions = SAMPLES,
    files: Files = FILES,
) -> None:
    """Test whether the covariance is a Kronecker product at all.

    Parameters
    ----------
    data
        Samples, as for kronfit mle; or a saved GLMM.
    method
        For samples: auto, lrt, core, projection, lrt-chi2 or projection-chi2. For a GLMM: score,
        or sum for the likelihood ratio against a sum of two terms.
    term
        For a GLMM with several, the term to test: its label, or its number from 0.
    components
        For the projection test, the numbers of row and column components, as in 2,2.
    mean
        For samples, one mean for each entry (free) or none.
    """
    from kronfit.io.archive import is_saved_fit

    common = given(method=method, simulations=simulations, rng=seed, workers=workers)
    particular = given(mean=mean)
    if components is not None:
        particular["components"] = tuple(map(options.axis, options.split(components)))
    if is_saved_fit(data):
        from kronfit.cli.fits import load_glmm
        from kronfit.spacetime.assessment.separability import check_separability

        if particular:
            raise InputError("--components and --mean are for samples, not for a fit.")
        result = check_separability(
            load_glmm(data, "This test"), term and options.axis(term), **common
        )
    elif term is not None:
        raise InputError("--term is for a saved GLMM, not for samples.")
    else:
        from kronfit.matrix.hypothesis.separability import test_separability

        result = test_separability(_samples(data, samples, files), **particular, **common)
    show(result, as_json=json)


def square(
    data: str,
    /,
    *,
    diagonal: Literal["auto", "undefined"] = "auto",
    variable: str | None = None,
    simulations: Simulations = None,
    seed: Seed = 0,
    workers: Workers = None,
    json: Json = False,
    files: Files = FILES,
) -> None:
    """Test for dependence among the rows and columns of one square matrix.

    Parameters
    ----------
    data
        The matrix: an array file, or a table with or without labels.
    diagonal
        With undefined, ignore the diagonal. auto does so if it is empty.
    variable
        The array to use, in a NetCDF or NPZ file with several.
    """
    from kronfit.matrix.hypothesis.square import test_square

    common = given(simulations=simulations, rng=seed, workers=workers)
    show(test_square(files.array(data, variable), diagonal=diagonal, **common), as_json=json)
