"""Coding labels as integers, and finding one list of labels in another."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.text import label_text


@dataclass(frozen=True)
class Labels:
    """Row i has the label `levels[codes[i]]`. Each level occurs; an empty row has the code -1."""

    codes: Array
    levels: pd.Index

    def take(self, rows: Array) -> "Labels":
        codes = self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.levels) + 1)[1:] > 0
        return Labels(codes, self.levels).keeping(used)

    def keeping(self, keep: Array) -> "Labels":
        """The same rows, with the levels outside the mask made empty."""
        if keep.all():
            return self
        recode = np.append(np.where(keep, np.cumsum(keep) - 1, -1), -1)
        return Labels(recode[self.codes], self.levels[keep])


def code_labels(values: Any) -> Labels:
    """Levels are sorted, or in the order of their categories. Blank text is empty."""
    codes, found = pd.factorize(values, sort=True)
    if isinstance(found.dtype, pd.CategoricalDtype):
        found = found.astype(found.dtype.categories.dtype)
    labels = Labels(codes, pd.Index(found, tupleize_cols=False))
    if labels.levels.dtype.kind not in "OU":
        return labels
    blank = [isinstance(level, str) and not level.strip() for level in labels.levels.tolist()]
    return labels.keeping(~np.array(blank, dtype=bool))


def find_labels(wanted: pd.Index, known: pd.Index) -> Array:
    """The position in `known` of each label, or -1.

    Files lose types, zeros, case and spaces. So a label with no exact match takes the one that
    differs only in those, provided that there is just one: "01001" finds 1001.
    """
    known_labels, wanted_labels = known.tolist(), wanted.tolist()
    exact = {label: i for i, label in enumerate(known_labels)}
    found = np.array([exact.get(label, -1) for label in wanted_labels], dtype=np.intp)
    if (found < 0).any():
        keys = [_loosely(label) for label in known_labels]
        counts = Counter(keys)
        loose = {key: i for i, key in enumerate(keys) if counts[key] == 1}
        for i in np.flatnonzero(found < 0):
            found[i] = loose.get(_loosely(wanted_labels[i]), -1)
    return found


def lookalikes(labels: pd.Index) -> Array:
    """A mask of the labels that differ from another only in type, zeros, case or spaces."""
    return pd.Index([_loosely(label) for label in labels.tolist()]).duplicated(keep=False)


def _loosely(label: Any) -> str:
    text = label_text(label).strip().casefold()
    digits = text.removesuffix(".0")
    return (digits.lstrip("0") or "0") if digits.isdecimal() else text
