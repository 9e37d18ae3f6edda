"""The functions, methods and operators of Python and NumPy that a jitted function may use."""

import importlib
import pkgutil

# Each module registers what it implements.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
