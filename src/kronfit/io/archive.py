"""Saved fits: a zip of one JSON file and NPY arrays. docs/saved-format.md describes it."""

import json
import math
import zipfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from kronfit import __version__
from kronfit.arrays import Array
from kronfit.errors import InputError, TooLargeError
from kronfit.io.codec import PLAIN_KINDS, decode, encode
from kronfit.io.files import PathLike, local_file, reading
from kronfit.io.output import atomic, check_output
from kronfit.limits import require_memory
from kronfit.text import quoted

VERSION = 2
MANIFEST = "fit.json"
MAX_MANIFEST_BYTES = 200_000_000
MAX_BYTES = 16_000_000_000
MAX_ARRAYS = 100_000

# By name, so that saving or loading one kind of fit does not import the other.
KINDS = {
    "glmm": "kronfit.spacetime.results.fit.Fit",
    "hurdle": "kronfit.spacetime.results.hurdle.HurdleFit",
    "mle": "kronfit.matrix.results.estimate.Estimate",
}


def save(fit: Any, path: PathLike) -> None:
    """Write a fit to `path`, whole or not at all. An existing file must be a saved fit itself."""
    kinds = {name: kind for kind, name in KINDS.items()}
    names = [f"{cls.__module__}.{cls.__qualname__}" for cls in type(fit).__mro__]
    kind = next((kinds[name] for name in names if name in kinds), None)
    if kind is None:
        raise InputError(f"Only results of glmm and mle can be saved, not a {type(fit).__name__}.")
    check_place(path)
    write_state(kind, _converter(kind).to_state(fit), path)


def load(path: PathLike, objects: Mapping[str, Any] | None = None) -> Any:
    """Read a saved fit, and verify it. No code in the file, or named by it, is ever run.

    `objects` supplies what a file cannot hold: kernels of your own, by their names in the formula.
    """
    kind, state = read_state(path)
    restore = _converter(kind).from_state
    with reading(Path(path), "a saved fit"):
        return restore(*state) if kind == "mle" else restore(state, objects)


def _converter(kind: str) -> Any:
    return import_module(
        "kronfit.matrix.results.state" if kind == "mle" else "kronfit.spacetime.results.state"
    )


def check_place(path: PathLike) -> None:
    """Refuse to put a fit in the place of a file of another sort, such as the data."""
    target = check_output(path)
    if target.exists() and target.stat().st_size and not is_saved_fit(target):
        raise InputError(f"{path} exists and is not a saved fit. Choose another name.")


def is_saved_fit(path: PathLike) -> bool:
    """Whether the file is a zip whose first member is the manifest."""
    file = local_file(path)
    with reading(file, "a file"), file.open("rb") as stream:
        start = stream.read(30 + len(MANIFEST))
    return start.startswith(b"PK") and start.endswith(MANIFEST.encode())


def write_state(kind: str, state: Any, path: PathLike) -> None:
    tree, arrays = encode(state)
    manifest = {"format": "kronfit", "version": VERSION, "kind": kind, "written_by": __version__}
    text = json.dumps({**manifest, "state": tree}, allow_nan=False).encode()
    _check_limits(len(text), len(text) + sum(a.nbytes + 128 for a in arrays), len(arrays))
    with atomic(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), text, zipfile.ZIP_DEFLATED)
        for k, array in enumerate(arrays):
            entry = zipfile.ZipInfo(f"arrays/{k}.npy")
            # Large arrays take far longer to compress than to write.
            entry.compress_type = zipfile.ZIP_DEFLATED if array.nbytes < 1e6 else zipfile.ZIP_STORED
            with archive.open(entry, "w", force_zip64=array.nbytes > 1e9) as member:
                npy.write_array(member, array, (1, 0), allow_pickle=False)


def read_state(path: PathLike) -> tuple[str, Any]:
    file = local_file(path)
    foreign = InputError(
        f"{path} is not a saved fit, or is cut short. Fits are written by fit.save() and by --save."
    )
    with reading(file, "a saved fit"), file.open("rb") as stream:
        if not zipfile.is_zipfile(stream):
            raise foreign
        with zipfile.ZipFile(stream) as archive:
            members = {member.filename: member for member in archive.infolist()}
            methods = {member.compress_type for member in members.values()}
            if MANIFEST not in members or methods - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise foreign
            size = sum(member.file_size for member in members.values())
            _check_limits(members[MANIFEST].file_size, size, len(members) - 1)
            require_memory(3 * size, f"Loading {path}", "Load it on a larger machine.")
            with archive.open(MANIFEST) as member:
                manifest = json.loads(member.read(members[MANIFEST].file_size))
            if manifest.get("format") != "kronfit":
                raise foreign
            if manifest["version"] not in range(1, VERSION + 1) or manifest["kind"] not in KINDS:
                raise InputError(
                    f"{path} holds a fit of kind {quoted(manifest['kind'])} in format "
                    f"{quoted(manifest['version'])}, which kronfit {__version__} does not read. "
                    f"Install kronfit {quoted(manifest['written_by'])}, which wrote it, or later."
                )
            # Popping lets each array be read once, so the sizes checked above bound the memory.
            state = decode(
                manifest["state"], lambda k: _array(archive, members.pop(f"arrays/{k}.npy"))
            )
            return manifest["kind"], state


def _check_limits(manifest_bytes: int, all_bytes: int, arrays: int) -> None:
    if manifest_bytes > MAX_MANIFEST_BYTES or all_bytes > MAX_BYTES or arrays > MAX_ARRAYS:
        raise TooLargeError(
            f"A saved fit may hold {MAX_BYTES / 1e9:g} GB in {MAX_ARRAYS:,} arrays, and "
            f"{MAX_MANIFEST_BYTES / 1e6:g} MB of JSON. This one has {all_bytes / 1e9:.3g} GB in "
            f"{arrays:,} arrays, and {manifest_bytes / 1e6:.3g} MB of JSON."
        )


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """The header is checked against the member's size before anything is allocated."""
    with archive.open(member) as stream:
        if npy.read_magic(stream) != (1, 0):
            raise ValueError(f"{member.filename} is not in NPY format 1.0")
        shape, _, dtype = npy.read_array_header_1_0(stream)
        if dtype.kind not in PLAIN_KINDS or not dtype.itemsize:
            raise ValueError(f"{member.filename} holds values of type {dtype}")
        size = math.prod(shape) * dtype.itemsize
        if size != member.file_size - stream.tell() or max(shape, default=0) > MAX_BYTES:
            raise ValueError(f"{member.filename} does not have the size that it states")
        stream.seek(0)
        # Reading to the end makes zipfile verify the member's CRC.
        return np.asarray(npy.read_array(stream, allow_pickle=False))
