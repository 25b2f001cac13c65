"""`kronfit plot` and `kronfit report`."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter, validators

from kronfit.cli import options
from kronfit.cli.options import FILES, Files, Flag, Simulations, given, split
from kronfit.cli.printing import stopping_at_once, tell
from kronfit.errors import InputError

FIGURE_SUFFIXES = ".png", ".pdf", ".svg"


@Parameter(name="*", group=Group("What a fit does not keep", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class Sources:
    """The further files that a figure draws on.

    Parameters
    ----------
    new
        A table of rows to predict at, such as a grid. If it has no time, it is used at each.
    weights
        In a total, each row's weight, such as a cell's area: a column of --new, or a number.
    areas
        Polygons: a GeoJSON file, a GeoPackage or a shapefile. Needs the extra 'maps'.
    layer
        The layer of a GeoPackage that has several.
    names
        A table with the stations' coordinates or codes and their names, such as the data file.
    label
        The column of --areas or --names that holds the labels, if that is not evident.
    """

    new: Annotated[str | None, Parameter(alias="--grid")] = None
    weights: str | None = None
    areas: str | None = None
    layer: str | None = None
    names: str | None = None
    label: str | None = None

    def check_output(self, out: str, fit: str, suffixes: tuple[str, ...]) -> None:
        from kronfit.io.output import check_output

        check_output(out, filter(None, [fit, self.new, self.areas, self.names]), suffixes)
        if self.layer is not None and self.areas is None:
            raise InputError("--layer applies to --areas only.")

    def read(self, model: Any, files: Files) -> dict[str, Any]:
        """As the options of a figure or a report."""
        from kronfit.io.polygons import read_polygons
        from kronfit.io.tables import read_table

        found = given(weights=self.weights, label=self.label)
        with suppress(KeyError, ValueError):
            found["weights"] = float(found["weights"])
        layout = asdict(files) | {
            "wide": split(files.wide) or None,
            "ids": split(files.ids) or None,
        }
        for name, path in given(new=self.new, names=self.names).items():
            if not hasattr(model, "predict"):
                raise InputError(f"--{name} applies to a fit from kronfit glmm only.")
            found[name] = read_table(path, like=model, **given(**layout))
        if self.areas is not None:
            found["areas"] = read_polygons(self.areas, self.layer)
        return found


SOURCES = Sources()


def plot(
    fit: str,
    kind: str | None = None,
    /,
    *,
    out: str = "figure.png",
    name: list[str] | None = None,
    show: str | None = None,
    exceed: float | None = None,
    by: str | None = None,
    at: list[str] | None = None,
    times: str | None = None,
    mean_of: str | None = None,
    coords: str | None = None,
    term: str | None = None,
    part: Literal["presence", "positive"] | None = None,
    scale: Literal["response", "original", "link"] | None = None,
    offset: Annotated[bool | None, Parameter(negative="--no-offset")] = None,
    no_random: Flag = False,
    random: list[str] | None = None,
    groups: list[str] | None = None,
    last: int | None = None,
    level: float | None = None,
    simulations: Simulations = None,
    seed: Annotated[
        int | None, Parameter(alias="--rng", validator=validators.Number(gte=0))
    ] = None,
    dpi: Annotated[int, Parameter(validator=validators.Number(gte=30, lte=1200))] = 200,
    sources: Sources = SOURCES,
    files: Files = FILES,
) -> None:
    """Draw one figure of a saved fit. Needs the extra 'plot'.

    Parameters
    ----------
    fit
        A fit saved by kronfit glmm or kronfit mle.
    kind
        For a GLMM: field, effect, total, map, series, correlations, residuals or variogram. For an
        MLE: factors or thresholds.
    out
        The figure to write: .png, .pdf or .svg.
    name
        For effect, a predictor or a smooth. Repeat for more. By default, all.
    show
        For map: mean, se, lower, upper, risk or exceedance. For field: estimate or se. For total:
        total or area.
    exceed
        For map, the value to be exceeded. With an offset it is a rate or a relative risk.
    by
        The columns whose values have a curve or a panel each. For total, first that of the axis.
    at
        Hold a column at a value, as in species=cod. Repeat for more.
    times
        The times to draw, with commas between them.
    mean_of
        For total, draw the density-weighted means of these columns, such as X,Y.
    coords
        For map, the two columns to draw along, if not the model's coordinates.
    term
        The random term: its label, or its number from 0.
    part
        Only this part of a hurdle model.
    scale
        The scale of the predictions (response). original undoes a transformation such as log(y).
    offset
        Whether predictions include the offset. They do, but for risk and exceedance.
    no_random
        Leave out every random term but the smooths.
    random
        The same, but keep this term: its label, or its number from 0. Repeat for more.
    groups
        For series, a station or area to draw: its name, or values such as -73.7,42.6. Repeat for
        more.
    last
        For series, how many of the latest times to draw (100).
    level
        The coverage of the intervals (0.95).
    seed
        Seed for the residuals and the variogram.
    dpi
        Dots per inch.
    """
    from kronfit import plots
    from kronfit.io.archive import load
    from kronfit.io.output import atomic

    sources.check_output(out, fit, FIGURE_SUFFIXES)
    model, columns = load(fit), split(by)
    chosen = sources.read(model, files) | given(
        name=name,
        show=show,
        exceed=exceed,
        by=None if by is None else columns[0] if len(columns) == 1 else columns,
        at=options.assignments(at, "--at", "species=cod") or None,
        times=split(times) or None,
        mean_of=split(mean_of) or None,
        coords=split(coords) or None,
        term=term and options.axis(term),
        part=part,
        scale=scale,
        offset=offset,
        random=list(map(options.axis, random)) if random else False if no_random else None,
        groups=groups and list(map(_group, groups)),
        last=last,
        level=level,
        simulations=simulations,
        rng=seed,
    )
    with stopping_at_once():
        figure = plots.detached(model, kind, **chosen)
    with atomic(out) as stream:
        figure.savefig(stream, format=Path(out).suffix[1:].lower(), dpi=dpi)
    tell(f"Wrote {out}.")


def _group(text: str) -> Any:
    """A name may hold commas, and coordinates are numbers."""
    with suppress(ValueError):
        if len(values := tuple(map(float, split(text)))) > 1:
            return values
    return text


def report(
    fit: str, /, *, out: str = "report.html", sources: Sources = SOURCES, files: Files = FILES
) -> None:
    """Write one self-contained HTML page on a saved fit. Needs the extra 'plot'.

    Parameters
    ----------
    fit
        A fit saved by kronfit glmm or kronfit mle.
    out
        The page to write.
    """
    from kronfit import plots
    from kronfit.io.archive import load
    from kronfit.io.output import atomic

    sources.check_output(out, fit, (".html", ".htm"))
    model = load(fit)
    page = plots.report(model, **sources.read(model, files))
    with atomic(out) as stream:
        stream.write(page.encode(errors="replace"))
    tell(f"Wrote {out}.")
