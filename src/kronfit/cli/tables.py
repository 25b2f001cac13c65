"""`kronfit table` and `kronfit effect`: a saved GLMM's results, as files."""

from typing import Any, Literal

from kronfit.cli import options
from kronfit.cli.fits import load_glmm
from kronfit.cli.options import Json, Out, Seed, split
from kronfit.cli.printing import show_table, stopping_at_once
from kronfit.errors import InputError

Name = Literal[
    "coef",
    "ratios",
    "params",
    "anova",
    "correlations",
    "vcov",
    "profile",
    "check",
    "loo",
    "residuals",
]


def table(
    fit: str,
    name: Name = "coef",
    /,
    *,
    term: str | None = None,
    part: Literal["presence", "positive"] | None = None,
    level: float = 0.95,
    seed: Seed = 0,
    out: Out = None,
    json: Json = False,
) -> None:
    """Print or write one of a saved GLMM's tables.

    Parameters
    ----------
    fit
        A fit saved by kronfit glmm --save.
    name
        coef has each coefficient's test, ratios the same as rate or odds ratios, and anova a test
        for each term.
    term
        For correlations, the random term: its label, or its number from 0.
    part
        Only this part of a hurdle model.
    level
        The coverage of the intervals of coef, ratios, correlations and profile.
    """
    import pandas as pd

    options.check_outputs([fit], out=out)
    model = load_glmm(fit, "A table")
    if part is not None or name in ("correlations", "vcov", "profile"):
        model = model.named_part(part)
    if level != 0.95 and name not in ("coef", "ratios", "correlations", "profile"):
        raise InputError(f"--level does not apply to {name}.")
    tables = {
        "coef": lambda: model.coefficients(level=level),
        "ratios": lambda: model.coefficients(level=level, ratios=True),
        "params": lambda: model.params,
        "anova": model.anova,
        "correlations": lambda: model.correlations(term and options.axis(term), level=level),
        "vcov": lambda: model.vcov,
        "profile": lambda: model.profile(level=level),
        "check": lambda: pd.DataFrame(list(model.check())),
        "loo": lambda: model.loo().rows,
        "residuals": lambda: model.residuals(rng=seed).to_frame(),
    }
    with stopping_at_once():
        found = tables[name]()
    show_table(_flat(found, name), out, json, name)


def _flat(found: Any, name: str) -> Any:
    """With the index as columns, if it says anything."""
    last = {"profile": "parameter", "loo": "row", "residuals": "row"}.get(name, "coefficient")
    names = [*found.index.names[:-1], found.index.names[-1] or last]
    flat = found.rename_axis(names).reset_index(allow_duplicates=True)
    return flat.drop(columns=last) if name in ("params", "check") else flat


def effect(
    fit: str,
    name: str,
    /,
    *,
    by: str | None = None,
    at: list[str] | None = None,
    values: str | None = None,
    scale: Literal["response", "original", "link"] | None = None,
    level: float = 0.95,
    out: Out = None,
    json: Json = False,
) -> None:
    """The mean response along one predictor of a saved GLMM, with its band.

    Parameters
    ----------
    fit
        A fit saved by kronfit glmm --save.
    name
        A column; or a smooth, such as "s(depth)", for its own contribution on the link scale.
    by
        Give a curve for each level of this column.
    at
        Hold another predictor at a value, as in year=2010. Repeat for more. By default each is at
        its median, or its commonest level.
    values
        The predictor's values, with commas between them.
    scale
        The scale of the mean (response).
    level
        The coverage of the band.
    """
    options.check_outputs([fit], out=out)
    model, held = load_glmm(fit, "An effect"), options.assignments(at, "--at", "year=2010")
    with stopping_at_once():
        found = model.effect(
            name, by=by, at=held, values=split(values) or None, scale=scale, level=level
        )
    show_table(found, out, json, "effect")
