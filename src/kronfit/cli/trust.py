"""`kronfit compare` and `kronfit validate`: how far to trust a saved GLMM."""

from typing import Literal

from kronfit.cli import options
from kronfit.cli.fits import load_glmm
from kronfit.cli.options import Json, Out, Seed, Workers
from kronfit.cli.printing import show, show_json, show_table, show_text


def compare(*fits: str, out: Out = None, json: Json = False) -> None:
    """Rank saved fits of the same data by AIC.

    Parameters
    ----------
    fits
        Two or more fits saved by kronfit glmm --save, or by kronfit mle --save.
    """
    from kronfit.io.archive import load
    from kronfit.spacetime.assessment.compare import Ranking
    from kronfit.spacetime.assessment.compare import compare as rank

    options.check_outputs(list(fits), out=out)
    ranking = rank({path: load(path) for path in fits})
    table = ranking.reset_index()
    if out is not None:
        show_table(table, out, False, "fits")
    if json:
        show_json({"fits": table.to_dict("records")})
    else:
        show_text(repr(Ranking(ranking)))


def validate(
    fit: str,
    /,
    *,
    by: Literal["row", "site", "block", "time"] = "row",
    folds: int = 5,
    axis: str | None = None,
    horizon: int = 1,
    level: float = 0.95,
    seed: Seed = 0,
    workers: Workers = None,
    out: str | None = None,
    json: Json = False,
) -> None:
    """Cross-validate a saved GLMM.

    Parameters
    ----------
    fit
        A fit saved by kronfit glmm --save.
    by
        Hold out random rows, whole sites, compact regions, or each of the last times.
    folds
        The number of refits.
    axis
        The columns of the sites or the times, where the formula leaves a doubt.
    horizon
        With --by time, how many observed times ahead to forecast.
    level
        The coverage of the intervals.
    out
        Write each held-out row's forecast and scores here: .csv, .tsv, .xlsx or .parquet.
    """
    from kronfit.spacetime.assessment.validate import cross_validate

    options.check_outputs([fit], out=out)
    result = cross_validate(
        load_glmm(fit, "Cross-validation"),
        by,
        folds=folds,
        axis=axis,
        horizon=horizon,
        level=level,
        rng=seed,
        workers=workers,
    )
    if out is not None:
        show_table(result.rows.reset_index(), out, False, "rows")
    show(result, as_json=json)
