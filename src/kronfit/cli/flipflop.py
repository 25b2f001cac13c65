"""`kronfit flipflop`."""

from pathlib import Path
from typing import Any, Literal

from kronfit.cli import matrix_options, options
from kronfit.cli.options import FILES, SAMPLES, Files, Json, SampleOptions, Seed, split
from kronfit.cli.printing import show, show_table, tell


def flipflop(
    data: str,
    /,
    *,
    start: str | None = None,
    sweeps: int = 500,
    mean: Literal["free", "zero"] = "free",
    seed: Seed = 0,
    out: str | None = None,
    plot: str | None = None,
    json: Json = False,
    samples: SampleOptions = SAMPLES,
    files: Files = FILES,
) -> None:
    """Run the plain flip-flop iteration, whether or not an MLE exists.

    Parameters
    ----------
    data
        Samples, as for kronfit mle.
    start
        random; or for each axis, identity or a file that holds a matrix, as in identity,B.csv.
    sweeps
        The most sweeps to take.
    mean
        One mean for each entry, or none.
    out
        Write the trace here: .csv, .tsv, .xlsx or .parquet.
    plot
        Draw the trace here: .png, .pdf or .svg. Needs the extra 'plot'.
    """
    from kronfit.io.output import atomic, check_output
    from kronfit.matrix import plain_iteration

    options.check_outputs([data, *split(start)], out=out)
    if plot is not None:
        check_output(plot, [data], (".png", ".pdf", ".svg"))
    first: Any = start
    if start not in (None, "random"):
        first = [None if x == "identity" else files.array(x, main=False) for x in split(start)]
    Y, model = matrix_options.read(data, samples, files, mean)
    result = plain_iteration.flipflop(Y, first, sweeps, mean=model, rng=seed)
    if out is not None:
        show_table(result.trace, out, False, "trace")
    if plot is not None:
        figure = result.plot()
        with atomic(plot) as stream:
            figure.savefig(stream, format=Path(plot).suffix[1:].lower())
        tell(f"Wrote {plot}.")
    show(result, as_json=json)
