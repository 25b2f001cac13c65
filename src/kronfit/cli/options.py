"""Options that several commands share, and the reading of the files that they name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter, validators

from kronfit.errors import InputError

Flag = Annotated[bool, Parameter(show_default=False)]
Json = Annotated[bool, Parameter(help="Print one JSON object.", show_default=False)]
Seed = Annotated[
    int, Parameter(help="Seed for whatever is random.", validator=validators.Number(gte=0))
]
Simulations = Annotated[int | None, Parameter(help="The number of simulated data sets.")]
Workers = Annotated[int | None, Parameter(help="Processes to use; -1 for one a core.")]
Out = Annotated[str | None, Parameter(help="Write the table here: .csv, .tsv, .xlsx or .parquet.")]
Save = Annotated[str | None, Parameter(help="Save the fit here, for predict and report.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set, so that the others keep their defaults in Python."""
    return {name: value for name, value in options.items() if value is not None}


def split(text: str | None) -> list[str]:
    return [part.strip() for part in text.split(",")] if text else []


def assignments(items: list[str] | None, option: str, example: str) -> dict[str, str]:
    """NAME=VALUE items. A name may hold an equals sign, as a term of a formula can."""
    pairs = [item.rpartition("=") for item in items or ()]
    if not all(name.strip() and value.strip() for name, _, value in pairs):
        raise InputError(f"{option} takes a name and a value, as in {option} {example}.")
    return {name.strip(): value.strip() for name, _, value in pairs}


def number(text: str, option: str, words: tuple[str, ...] = ()) -> Any:
    if text in words:
        return text
    try:
        return float(text)
    except ValueError:
        allowed = " or ".join(["a number", *words])
        raise InputError(f"{option} takes {allowed}, not {text!r}.") from None


def axis(text: str) -> int | str:
    return int(text) if text.isdecimal() and len(text) < 10 else text


@Parameter(name="*", group=Group("Reading files", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class Files:
    """How to read tables.

    Parameters
    ----------
    decimal
        The decimal mark, where the file does not show it.
    dates
        dmy, mdy or ymd, where the file does not show the order; or a format such as %b-%y.
    na
        A spelling of a missing value, in place of the usual ones. Repeat for more.
    case
        Whether labels that differ only in letter case are one or two.
    encoding
        The text encoding, if not UTF-8: cp1252, utf-16, ...
    delimiter
        The character between fields, or tab.
    sheet
        The sheet of a workbook.
    header
        The line that holds the column names.
    wide
        For a table with one column a time: names for the time and the value, as in year,income.
    ids
        With --wide, the columns that are not times, with commas between them.
    totals
        With keep, rows of subtotals within a table are read as data.
    """

    decimal: Literal[".", ","] | None = None
    dates: str | None = None
    na: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None
    case: Literal["ignore", "keep"] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    header: int | None = None
    wide: str | None = None
    ids: str | None = None
    totals: Literal["drop", "keep"] | None = None

    def _text(self) -> dict[str, Any]:
        return given(na=self.na, case=self.case, encoding=self.encoding)

    def table(self, path: str, wanted: Sequence[str]) -> Any:
        """The file's columns, to be read by their uses."""
        from kronfit.io.tables import open_table

        layout = given(wide=self.wide and split(self.wide), ids=split(self.ids) or None)
        layout |= given(sheet=self.sheet, header=self.header, delimiter=self.delimiter)
        layout |= given(decimal=self.decimal, dates=self.dates, totals=self.totals)
        return open_table(path, wanted, **layout, **self._text())

    def neighbours(self, path: str) -> Any:
        from kronfit.io.neighbours import read_neighbours

        return read_neighbours(path, **self._text())

    def array(self, path: str, variable: str | None = None, *, main: bool = True) -> Any:
        """Only the main file of a command is laid out by --sheet and --delimiter."""
        from kronfit.io.arrays import read_array

        layout = given(sheet=self.sheet, delimiter=self.delimiter) if main else {}
        return read_array(path, variable=variable, decimal=self.decimal, **layout, **self._text())


@Parameter(name="*", group=Group("Finding the samples", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """Where the samples are in a file.

    Parameters
    ----------
    sample
        In a long table, the column that says which sample a row belongs to. In NetCDF, the
        dimension of the samples, if not the first.
    axes
        In a long table, the columns that say which row and column it is, as in channel,time.
    value
        In a long table, the column of values.
    variable
        The array to use, in a NetCDF or NPZ file with several.
    """

    sample: str | None = None
    axes: str | None = None
    value: str | None = None
    variable: str | None = None

    def read(
        self, path: str, files: Files, labels: Sequence[str] = (), numbers: Sequence[str] = ()
    ) -> tuple[Any, dict[str, Any]]:
        """The data, and the options that tell `mle` how they are laid out."""
        from kronfit.data.readings import Reading
        from kronfit.io.files import ARRAY_SUFFIXES, local_file

        axes = split(self.axes)
        layout = given(sample=self.sample, axes=axes or None, value=self.value)
        if local_file(path).suffix.lower() in ARRAY_SUFFIXES:
            return files.array(path, self.variable), layout
        if self.sample is None or self.value is None or not axes:
            raise InputError(
                f"{Path(path).name} is read as a long table, with one value a row. Name its "
                "columns, as in --sample subject --axes channel,time --value voltage."
            )
        uses = dict.fromkeys([self.sample, *axes, *labels], Reading("axis"))
        uses |= dict.fromkeys(numbers, Reading()) | {self.value: Reading("number")}
        return files.table(path, list(uses)).read(uses).frame, layout


FILES, SAMPLES = Files(), SampleOptions()


def check_outputs(
    inputs: list[str | None], save: str | None = None, out: str | None = None
) -> None:
    """Refuse a bad place for the output before the work, and not after it."""
    from kronfit.io.archive import check_place
    from kronfit.io.output import TABLE_SUFFIXES, check_output

    sources = [path for path in inputs if path is not None]
    if save is not None:
        check_output(save, sources)
        check_place(save)
    if out is not None:
        if save is not None and Path(save).resolve() == Path(out).resolve():
            raise InputError("--save and --out name the same file.")
        check_output(out, sources, TABLE_SUFFIXES)
