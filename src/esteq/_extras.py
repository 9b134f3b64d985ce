"""Import a library that only an extra installs."""

import importlib
from types import ModuleType

from esteq.errors import EsteqError

_INSTALLED_AS = {"sklearn": "scikit-learn"}


class MissingExtraError(EsteqError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """The module, or an error that names the command which installs it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise MissingExtraError(
            f'This needs {package}, which is not installed. Run `pip install ".[{extra}]"` in esteq\'s '
            f"source folder, or `pip install {_INSTALLED_AS.get(package, package)}`."
        ) from None
