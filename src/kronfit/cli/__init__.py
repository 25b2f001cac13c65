"""The command line. Each command imports what it needs when it runs, to keep light ones quick."""

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kronfit import __version__
from kronfit.cli.printing import tell
from kronfit.errors import InputError, KronfitError, MissingExtraError
from kronfit.text import command_line

RESULT, NO_RESULT, BAD_INPUT, FAULT, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 3, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: tell(f"Note: {message}")
            _run(sys.argv[1:] if arguments is None else arguments)
            sys.stdout.flush()
    except KeyboardInterrupt:
        tell("Interrupted.")
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes the stream again on its way out.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (InputError, MissingExtraError, OSError) as error:
        tell(f"Error: {error}")
        return BAD_INPUT
    except KronfitError as error:
        tell(f"No result: {error}")
        return NO_RESULT
    except MemoryError:
        tell("Error: the job ran out of memory. Use fewer data, or a larger machine.")
        return BAD_INPUT
    except Exception:
        tell(f"{traceback.format_exc()}This is a fault in kronfit {__version__}. Please report it.")
        return FAULT
    return RESULT


def _run(arguments: Sequence[str]) -> None:
    from cyclopts import CycloptsError, UnusedCliTokensError

    app = _app()
    try:
        command, bound, _ = app.parse_args(list(arguments), print_error=False, exit_on_error=False)
    except CycloptsError as error:
        name = " ".join(["kronfit", *(error.command_chain or ())])
        unquoted = isinstance(error, UnusedCliTokensError) and name == "kronfit glmm"
        hint = " Put the whole formula in quotes." if unquoted else ""
        raise InputError(f"{error}{hint}\nRun '{name} --help' for the usage.") from None
    with command_line():
        command(*bound.args, **bound.kwargs)


def _app() -> Any:
    from cyclopts import App, Parameter

    from kronfit.cli import figures, fits, flipflop, glmm, hypothesis, mle, plan, tables, trust

    app = App(
        name="kronfit",
        help="Space-time GLMMs, and the Kronecker covariance of matrix-valued samples.",
        version=__version__,
        help_format="markdown",
        default_parameter=Parameter(negative=()),
    )
    tests = App(name="test", sort_key=3, help="Test a factor, separability, or groups.")
    for test in (hypothesis.factor, hypothesis.separability, hypothesis.square):
        tests.command(test)
    tests.command(hypothesis.means, name="mean")
    tests.command(hypothesis.equal)
    commands: list[Any] = [
        *(
            glmm.glmm,
            glmm.predict,
            tables.table,
            tables.effect,
            mle.mle,
            flipflop.flipflop,
            plan.plan,
        ),
        *(figures.plot, figures.report, fits.summary, trust.compare, trust.validate, fits.example),
    ]
    app.command(tests)
    for position, command in enumerate(commands):
        app.command(command, sort_key=position)
    return app
