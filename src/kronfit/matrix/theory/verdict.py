"""What can be said about a maximum of the likelihood, and the error for when there is none."""

from enum import StrEnum
from typing import Any

from kronfit.errors import KronfitError


class Verdict(StrEnum):
    """Whether the likelihood has a maximum, and whether it has only one."""

    UNBOUNDED = "unbounded"
    NOT_ATTAINED = "not_attained"
    NONUNIQUE = "nonunique"
    UNIQUE = "unique"
    UNDECIDED = "undecided"
    DATA_DEPENDENT = "data_dependent"
    LOCAL = "local"
    PENALISED = "penalised"

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Verdict.UNBOUNDED: "the likelihood is unbounded, so no MLE exists",
    Verdict.NOT_ATTAINED: "the likelihood is bounded but has no maximum, so no MLE exists",
    Verdict.NONUNIQUE: "the likelihood has many maximisers, so the MLE is not unique",
    Verdict.UNIQUE: "the MLE exists and is unique",
    Verdict.UNDECIDED: "it could not be settled whether an MLE exists and is unique",
    Verdict.DATA_DEPENDENT: "the MLE exists, and is unique for some data but not for others",
    Verdict.LOCAL: "a strict local maximum; no theory says that it is the global one",
    Verdict.PENALISED: "the maximum of a penalised likelihood",
}


class MLEError(KronfitError):
    """The data admit no certified estimate. `diagnosis` holds all that was found."""

    def __init__(self, diagnosis: Any) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis
        self.verdict: Verdict = diagnosis.verdict
        self.witness = diagnosis.witness
