"""Graphs written as lists of words: GAL, GWT and INLA's graph files."""

from pathlib import Path

from kronfit.errors import InputError
from kronfit.io.files import note
from kronfit.text import listed

Pairs = list[tuple[str, str]]
Lines = list[tuple[int, list[str]]]
SUFFIXES = (".gal", ".gwt", ".adj", ".graph")


def read_list(file: Path, text: str) -> Pairs:
    """The pairs of neighbours. An area that has none is paired with empty text."""
    kind = file.suffix.lower()
    inla = kind in (".adj", ".graph")
    split = (row.partition("#")[0] if inla else row for row in text.split("\n"))
    rows = [(line, row.split()) for line, row in enumerate(split, 1) if row.strip()]
    line, head = rows[0] if rows else (1, [""])
    # GeoDa's header is a zero, the number of areas, the map's name and the column of its IDs.
    size = head[1] if len(head) > 1 and not inla else head[0]
    if not size.isdecimal() or len(size) > 7:
        raise InputError(f"{file} does not start with the number of areas, as a {kind} file does.")
    body = [(line, head[1:]), *rows[1:]] if inla else rows[1:]
    pairs = (
        _links(file, body, int(size)) if kind == ".gwt" else _entries(file, body, int(size), inla)
    )
    areas = {area for pair in pairs for area in pair} - {""}
    if inla and areas == set(map(str, range(int(size)))):  # INLA too counts these from 1
        pairs = [(str(int(a) + 1), b and str(int(b) + 1)) for a, b in pairs]
    if inla or kind == ".gwt" or len(head) < 4 or head[-1].lower() == "unknown":
        note_row_numbers(file, {area for pair in pairs for area in pair} - {""})
    return pairs


def note_row_numbers(file: Path, areas: set[str]) -> None:
    first = int("0" not in areas)
    if areas == set(map(str, range(first, first + len(areas)))):
        note(
            f"The areas in {file} are numbered {first} to {first + len(areas) - 1}. These may be "
            "the row numbers of the map and not its IDs, as spdep writes by default. If the data's "
            "labels do not number the map's rows in order, the areas get the wrong neighbours: "
            "write the file with IDs, as write.nb.gal(nb, file, oldstyle=FALSE) does."
        )


def _entries(file: Path, rows: Lines, size: int, free: bool) -> Pairs:
    """For each area its label, a count and that many labels. Unless `free`, each starts a line."""
    words = [(line, word) for line, row in rows for word in row]
    pairs, at = [], 0
    while at < len(words):
        (line, area), (second, count) = [*words[at : at + 2], (0, "")][:2]
        placed = free or (second == line and (at == 0 or words[at - 1][0] != line))
        if not (
            placed and count.isdecimal() and len(count) < 10 and at + 2 + int(count) <= len(words)
        ):
            raise InputError(
                f"Line {line} of {file} should hold a label and its number of neighbours, followed "
                "by that many labels. A count may be wrong, or a label may hold a space."
            )
        pairs += [(area, word) for _, word in words[at + 2 : at + 2 + int(count)] or [(0, "")]]
        at += 2 + int(count)
    if len(areas := {area for area, _ in pairs}) != size:
        raise InputError(f"{file} announces {size} areas and lists {len(areas)}.")
    if unknown := sorted({other for _, other in pairs} - areas - {""}):
        raise InputError(f"{file} names neighbours that have no entry: {listed(unknown)}.")
    return pairs


def _links(file: Path, rows: Lines, size: int) -> Pairs:
    """Two labels and a distance or a weight on each line. Areas without neighbours have no line."""
    for line, row in rows:
        if len(row) != 3:
            raise InputError(f"Line {line} of {file} should hold two labels and a number.")
    pairs = [(a.strip('"'), b.strip('"')) for _, (a, b, _) in rows]
    if len({row[2] for _, row in rows}) > 1:
        note(f"Every line of {file} is read as a link. Its distances or weights are not used.")
    areas, numbers = {area for pair in pairs for area in pair}, range(1, size + 1)
    if len(areas) > size or not areas:
        raise InputError(f"{file} announces {size} areas and lists {len(areas)}.")
    if all(area.isdecimal() and str(int(area)) == area and int(area) in numbers for area in areas):
        return pairs + [(str(k), "") for k in numbers if str(k) not in areas]
    if len(areas) < size:
        note(f"{file} names {len(areas)} of its {size} areas. It cannot list those with no links.")
    return pairs
