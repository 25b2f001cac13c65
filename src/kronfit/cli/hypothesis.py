"""`kronfit test`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from kronfit.cli import matrix_options, options
from kronfit.cli.matrix_options import Covariates, Groups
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

Shrinkage = Annotated[float | None, Parameter(help="The shrinkage of the fit that whitens (0.05).")]


def factor(
    data: str,
    /,
    *,
    axis: str,
    null: str = "identity",
    alternative: Literal["unstructured", "diagonal", "cs", "ar1"] = "unstructured",
    mean: Literal["free", "zero"] = "free",
    groups: Groups = None,
    covariates: Covariates = None,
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

    Y, model = matrix_options.read(data, samples, files, mean, groups, covariates)
    result = test_factor(
        Y,
        options.axis(axis),
        files.array(null, main=False) if Path(null).suffix else null,
        alternative=alternative,
        mean=model,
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
    groups: Groups = None,
    covariates: Covariates = None,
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
        For samples: auto, signs, lrt, core, projection, lrt-chi2 or projection-chi2. For a GLMM:
        score, or sum for the likelihood ratio against a sum of two terms.
    term
        For a GLMM with several, the term to test: its label, or its number from 0.
    components
        For the projection test, the numbers of row and column components, as in 2,2.
    mean
        For samples, one mean for each entry (free) or none.
    """
    from kronfit.io.archive import is_saved_fit

    common = given(method=method, simulations=simulations, rng=seed, workers=workers)
    particular = given(mean=mean, groups=groups, covariates=covariates)
    if components is not None:
        particular["components"] = tuple(map(options.axis, options.split(components)))
    if is_saved_fit(data):
        from kronfit.cli.fits import load_glmm
        from kronfit.spacetime.assessment.separability import check_separability

        if particular:
            raise InputError(
                "--components and the options of the mean are for samples, not for a fit."
            )
        result = check_separability(
            load_glmm(data, "This test"), term and options.axis(term), **common
        )
    elif term is not None:
        raise InputError("--term is for a saved GLMM, not for samples.")
    else:
        from kronfit.matrix.hypothesis.separability import test_separability

        Y, model = matrix_options.read(data, samples, files, mean or "free", groups, covariates)
        result = test_separability(Y, mean=model, components=particular.get("components"), **common)
    show(result, as_json=json)


def means(
    data: str,
    /,
    *,
    groups: Groups,
    shrinkage: Shrinkage = None,
    simulations: Simulations = None,
    seed: Seed = 0,
    workers: Workers = None,
    json: Json = False,
    samples: SampleOptions = SAMPLES,
    files: Files = FILES,
) -> None:
    """Test whether groups of samples have the same mean, by permutation.

    Parameters
    ----------
    data
        Samples, as for kronfit mle.
    """
    from kronfit.matrix.hypothesis.groups import test_mean

    common = given(shrinkage=shrinkage, simulations=simulations, rng=seed, workers=workers)
    Y, model = matrix_options.read(data, samples, files, groups=groups)
    show(test_mean(Y, model, **common), as_json=json)


def equal(
    data: str,
    /,
    *,
    groups: Groups,
    axis: str | None = None,
    shrinkage: Shrinkage = None,
    simulations: Simulations = None,
    seed: Seed = 0,
    workers: Workers = None,
    json: Json = False,
    samples: SampleOptions = SAMPLES,
    files: Files = FILES,
) -> None:
    """Test whether groups of samples have the same covariance, by permutation.

    Parameters
    ----------
    data
        Samples, as for kronfit mle.
    axis
        Compare only this axis's factor: 1 for rows, 2 for columns, or a name.
    """
    from kronfit.matrix.hypothesis.groups import test_equal

    common = given(shrinkage=shrinkage, simulations=simulations, rng=seed, workers=workers)
    Y, model = matrix_options.read(data, samples, files, groups=groups)
    show(test_equal(Y, model, axis and options.axis(axis), **common), as_json=json)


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
