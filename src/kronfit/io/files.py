"""What every reader shares: local paths, limits on size, and the wording of messages."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from kronfit.errors import InputError, KronfitError, MissingExtraError, TooLargeError
from kronfit.text import listed, option, quoted

PathLike: TypeAlias = str | os.PathLike[str]

NETCDF = (".nc", ".nc4", ".cdf")
ARRAY_SUFFIXES = (".npy", ".npz", *NETCDF)

MAX_TEXT_BYTES = 2_000_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 500_000_000


class FileNote(UserWarning):
    """A reader left something out, or changed it, in order to make sense of a file."""


def note(message: str) -> None:
    warnings.warn(message, FileNote, stacklevel=2)


def local_file(path: PathLike) -> Path:
    """The path of an existing file on this machine. Nothing is ever fetched."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the path of a file, and got a {type(path).__name__}.")
    if "://" in str(path):
        raise InputError(f"{path} is a web address. kronfit reads local files: download it first.")
    file = Path(os.path.expanduser(path))
    if os.path.isdir(file):
        raise InputError(f"{path} is a folder. Name a file in it.")
    if not os.path.exists(file):
        raise InputError(f"There is no file {path}. Check the spelling and the current folder.")
    if not os.path.isfile(file):
        raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")
    if file.stat().st_size == 0:
        raise InputError(f"{path} is empty. The export that wrote it may have failed.")
    return file


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a format's library raises on a damaged file into an `InputError`."""
    try:
        yield
    except (KronfitError, KeyboardInterrupt, SystemExit):
        raise
    except PermissionError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}.") from error
    except BaseException as error:  # a panic in a Rust library is no Exception
        raise InputError(
            f"{path} cannot be read as {kind} ({str(error)[:200] or type(error).__name__}). "
            "It may be damaged, cut short or of another format."
        ) from error


def check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise TooLargeError(
            f"{path} spans {rows:,} rows and {columns:,} columns. The limits are {MAX_COLUMNS:,} "
            f"columns and {MAX_CELLS:,} cells. Remove what is not needed, stray cells included."
        )


def choose_array(file: Path, names: list[str], variable: str | None) -> str:
    if variable is None and len(names) == 1:
        return names[0]
    if variable is not None and variable in names:
        return variable
    if not names:
        raise InputError(f"{file} holds no array of numbers.")
    problem = "has several arrays" if variable is None else f"has no array {quoted(variable)}"
    raise InputError(
        f"{file} {problem}. Choose among {listed(names)}, as in {option('variable', names[0])}."
    )


def parquet_library() -> Any:
    try:
        from pyarrow import parquet
    except ImportError:
        raise MissingExtraError.naming("parquet", "A Parquet file") from None
    return parquet
