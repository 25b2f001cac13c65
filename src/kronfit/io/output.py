"""Output files: whole or absent, never in an input's place, and with labels that stay text."""

import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from kronfit.errors import InputError, TooLargeError
from kronfit.io.files import PathLike, parquet_library

if TYPE_CHECKING:
    import pandas as pd

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
SHEET_ROWS, SHEET_COLUMNS, SHEET_CHARACTERS = 1_048_575, 16_384, 32_767
_SIGNED = re.compile(r"[-+][0-9.,]*([eE][-+]?[0-9]+)?|-[Ii]nf")


def check_output(
    path: PathLike, inputs: Iterable[PathLike] = (), suffixes: tuple[str, ...] = ()
) -> Path:
    """The place to write, checked. Call it before a long job as well as after."""
    if not isinstance(path, str | os.PathLike) or "://" in str(path) or "\0" in str(path):
        raise InputError(f"{path!r} is not the path of a local file.")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if suffixes and Path(path).suffix.lower() not in suffixes:
        raise InputError(f"The name {path} must end in one of {', '.join(suffixes)}.")
    if ".parquet" in suffixes and Path(path).suffix.lower() == ".parquet":
        parquet_library()
    if os.path.exists(target):
        if not target.is_file():
            raise InputError(f"{path} is a folder or a device. Name a file to write.")
        for source in map(os.path.expanduser, inputs):
            if os.path.exists(source) and target.samefile(source):
                raise InputError(f"{path} is one of the inputs. Write to another file.")
    if not os.path.isdir(target.parent):
        raise InputError(f"{path} cannot be written: there is no folder {target.parent}.")
    if not os.access(target if os.path.exists(target) else target.parent, os.W_OK):
        raise InputError(f"{path} cannot be written: it, or its folder, is read-only.")
    return target


@contextmanager
def atomic(path: PathLike) -> Iterator[IO[bytes]]:
    """A stream that becomes the file only once all of it is on the disk."""
    target = check_output(path)
    draft = target.with_name(f".kronfit-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        draft.unlink(missing_ok=True)


def write_table(frame: "pd.DataFrame", path: PathLike) -> None:
    """Write the columns of `frame` as CSV, TSV, Excel (.xlsx) or Parquet, by the file's name."""
    save_table(frame, path)


def save_table(frame: "pd.DataFrame", path: PathLike, copied: Collection[str] = ()) -> None:
    check_output(path, suffixes=TABLE_SUFFIXES)
    suffix = Path(path).suffix.lower()
    with atomic(path) as stream:
        if suffix == ".parquet":
            frame.rename(columns=str).to_parquet(stream, index=False)
        elif suffix == ".xlsx":
            _write_sheet(frame, stream)
        else:
            write_delimited(frame, stream, "\t" if suffix == ".tsv" else ",", copied)


def write_delimited(
    frame: "pd.DataFrame", stream: IO[Any], delimiter: str = ",", copied: Collection[str] = ()
) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it.

    The columns `copied` hold the text of another file, in which -1.50 is a number.
    """
    safe = frame.rename(columns=_inert)
    for j, dtype in enumerate(frame.dtypes):
        if dtype.kind in "OUT":
            column = frame.iloc[:, j].astype(object)
            risky = [x for x in column.unique() if _inert(x) is not x]
            if frame.columns[j] in copied:
                risky = [x for x in risky if not _SIGNED.fullmatch(x)]
            if risky:
                safe.isetitem(j, column.mask(column.isin(risky), column.map(_inert)))
    safe.to_csv(stream, sep=delimiter, index=False, lineterminator="\n")


def _inert(cell: Any) -> Any:
    runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if runs else cell


def _write_sheet(frame: "pd.DataFrame", stream: IO[bytes]) -> None:
    import pandas as pd
    from xlsxwriter import Workbook

    if len(frame) > SHEET_ROWS or frame.shape[1] > SHEET_COLUMNS:
        raise TooLargeError(
            f"A sheet holds {SHEET_ROWS:,} rows and {SHEET_COLUMNS:,} columns, and the table has "
            f"{len(frame):,} and {frame.shape[1]:,}. Write .csv or .parquet."
        )
    with Workbook(stream, {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        day = book.add_format({"num_format": "yyyy-mm-dd"})
        moment = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        sheet.freeze_panes(1, 0)
        for j, (name, column) in enumerate(frame.items()):
            sheet.write_string(0, j, str(name))
            sheet.set_column(j, j, 19 if column.dtype.kind == "M" else max(12, len(str(name)) + 2))
            for i, cell in enumerate(column.tolist(), 1):
                if pd.isna(cell):
                    continue
                if isinstance(cell, bool):
                    sheet.write_boolean(i, j, cell)
                elif isinstance(cell, int | float) and abs(cell) < (
                    1e15 if isinstance(cell, int) else 1e308
                ):
                    sheet.write_number(i, j, cell)
                elif isinstance(cell, pd.Timestamp) and cell.tz is None and cell.year > 1900:
                    sheet.write_datetime(i, j, cell, day if cell == cell.normalize() else moment)
                elif len(str(cell)) > SHEET_CHARACTERS:
                    raise TooLargeError(f"A value of {name} is too long for a cell. Write .csv.")
                else:
                    sheet.write_string(i, j, str(cell))
