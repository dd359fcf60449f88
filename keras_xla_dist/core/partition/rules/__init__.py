"""How each operation is partitioned. One that is not listed runs whole."""

import importlib
import pkgutil

from keras_xla_dist.core.partition.rules.table import RULES, SIGNATURES

__all__ = ["RULES", "SIGNATURES"]

for _module in pkgutil.iter_modules(__path__):  # Each adds its rules to the table.
    importlib.import_module(f"{__name__}.{_module.name}")
