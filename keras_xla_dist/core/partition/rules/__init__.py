"""Holds the rules that say how each type of operation is partitioned.

Each module here registers its rules in `table`. An operation without a rule has its inputs
gathered, and runs whole on every replica.
"""

import importlib
import pkgutil

from keras_xla_dist.core.partition.rules.table import RULES, SIGNATURES

__all__ = ["RULES", "SIGNATURES"]

for _module in pkgutil.iter_modules(__path__):  # Each adds its rules to the table.
    importlib.import_module(f"{__name__}.{_module.name}")
