"""Models with Kronecker-structured covariance: space-time GLMMs and the matrix normal MLE.

The parts load on first use, so that light commands start at once.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from kronfit import kernels as kernels
    from kronfit.errors import ConvergenceError as ConvergenceError
    from kronfit.errors import InputError as InputError
    from kronfit.errors import KronfitError as KronfitError
    from kronfit.errors import TooLargeError as TooLargeError

# Module -> the public names that it defines.
_EXPORTS = {
    "errors": ["ConvergenceError", "InputError", "KronfitError", "TooLargeError"],
}
_SUBMODULES = ["kernels"]
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted([*_HOME, *_SUBMODULES])


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"kronfit.{name}")
        if name not in _HOME:
            raise AttributeError(f"module 'kronfit' has no attribute {name!r}")
        return getattr(import_module(f"kronfit.{_HOME[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage kronfit.glmm must not hide the function of the same name.
        if not (name in _HOME and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*__all__, "__version__"]


sys.modules[__name__].__class__ = _Package
