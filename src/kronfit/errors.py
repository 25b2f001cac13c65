"""The errors that kronfit raises on purpose."""

from typing import Any


class KronfitError(Exception):
    """Base of every error raised on purpose."""


class InputError(KronfitError, ValueError):
    """The data, the formula or an option is not acceptable."""


class NotEstimableError(InputError):
    """The data cannot tell a parameter's value."""


class TooLargeError(InputError):
    """The job is past a stated limit, or would not fit in memory."""


class MissingExtraError(KronfitError, ImportError):
    """An optional dependency is not installed."""

    @classmethod
    def naming(cls, extra: str, purpose: str) -> "MissingExtraError":
        return cls(
            f"{purpose} needs the extra '{extra}'. "
            f'Install it from the kronfit folder with: pip install ".[{extra}]"'
        )


class ConvergenceError(KronfitError):
    """An iteration stopped short of an answer. `state` holds where it stopped."""

    def __init__(self, message: str, state: Any = None) -> None:
        super().__init__(message)
        self.state = state


class FitWarning(UserWarning):
    """A failed check puts an answer in doubt."""
