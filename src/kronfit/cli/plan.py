"""`kronfit plan`. Its thresholds need neither SciPy nor pandas."""

import re
from typing import Literal

from kronfit.cli.options import Flag, Json, Seed, Simulations, Workers, given
from kronfit.cli.options import axis as read_axis
from kronfit.cli.printing import show, show_json, show_text
from kronfit.errors import InputError


def plan(
    *shape: str,
    n: int | None = None,
    mean: str = "free",
    table: Flag = False,
    test: Literal["factor", "separability", "square"] | None = None,
    power: float | None = None,
    correlation: float | None = None,
    axis: int | None = None,
    null: str | None = None,
    method: str | None = None,
    level: float | None = None,
    replicates: Simulations = None,
    seed: Seed = 0,
    workers: Workers = None,
    json: Json = False,
) -> None:
    """Say how many samples a shape needs, for the MLE or for the power of a test.

    Parameters
    ----------
    shape
        The lengths of one sample's axes, as in 64 256.
    n
        The number of samples: what holds for it, and which lengths would work.
    mean
        free, zero, or the rank of a regression mean.
    table
        Print the samples needed by every matrix shape up to this one.
    test
        Simulate this test's power at --n; or without --n, find the n that reaches --power.
    power
        The power to reach (0.8).
    correlation
        The size of the departure to detect (0.3).
    axis
        The axis that the test of a factor is about: 1 for rows, 2 for columns (the last).
    null
        The structure of that factor under the null hypothesis (identity).
    method
        The test's method (auto).
    level
        The test's level (0.05).
    """
    from kronfit.matrix.theory.plan import plan as thresholds
    from kronfit.matrix.theory.plan import threshold_table

    words = re.sub(r"[xX,\N{MULTIPLICATION SIGN}]", " ", " ".join(shape)).split()
    if not words or not all(word.isdecimal() and len(word) < 19 for word in words):
        raise InputError("Give the shape of one sample in whole numbers: kronfit plan 64 256.")
    lengths = tuple(map(int, words))
    options = given(correlation=correlation, axis=axis, null=null, method=method, level=level)
    options |= given(replicates=replicates, workers=workers)
    if table:
        if options or given(n=n, test=test, power=power):
            raise InputError("--table takes only a shape, --mean and --json.")
        _show_table(threshold_table(lengths, read_axis(mean)), json)
        return
    if test == "square" and n is None and power is None:
        n = 1
    result = thresholds(lengths, n, read_axis(mean))
    if test is None and power is None and not options:
        show(result, as_json=json)
        return
    if n is not None and power is not None:
        raise InputError("Give --n to find the power, or --power to find n, but not both.")
    from kronfit.matrix.hypothesis import power as simulated

    options |= given(test=test, mean=mean, rng=seed)
    if n is None:
        found = simulated.samples_for_power(lengths, **given(target=power), **options)
    else:
        found = simulated.power(lengths, n, **options)
    if json:
        show_json({**result.to_dict(), "power": found.to_dict()})
    else:
        # The test of one square matrix needs no MLE.
        show(*([] if test == "square" else [result]), found, as_json=False)


def _show_table(records: list[dict[str, int]], as_json: bool) -> None:
    if as_json:
        show_json({"thresholds": records})
        return
    lines = {0: ["", *dict.fromkeys(str(record["columns"]) for record in records)]}
    for record in records:
        sizes = dict.fromkeys(str(record[name]) for name in ("exists", "unique"))
        lines.setdefault(record["rows"], [str(record["rows"])]).append("/".join(sizes))
    width = 2 + max(len(entry) for line in lines.values() for entry in line)
    show_text(
        "The least n for an MLE, and after a slash for a unique one. Rows down, columns across."
    )
    show_text("\n".join("".join(entry.rjust(width) for entry in line) for line in lines.values()))
