"""The sandwich by algebra. Call the module itself, as ``esteq.derive(psi, data, params)``."""

import sys
from types import ModuleType

from esteq._extras import require

require("sympy", "derive")

from esteq.derive.derivation import Derivation, derive  # noqa: E402
from esteq.derive.expectations import Cov, E, Var, density  # noqa: E402
from esteq.derive.functions import expit, indicator  # noqa: E402
from esteq.derive.vectors import dot, vector  # noqa: E402

__all__ = ["Cov", "Derivation", "E", "Var", "density", "derive", "dot", "expit", "indicator", "vector"]


class _CallableModule(ModuleType):
    """Lets one name serve both `esteq.derive(...)` and `from esteq.derive import E`."""

    __call__ = staticmethod(derive)


sys.modules[__name__].__class__ = _CallableModule
