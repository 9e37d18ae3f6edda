"""The functions, methods and operators of Python and NumPy that a jitted function may use."""

import importlib
import pkgutil

# Each module registers what it implements.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
