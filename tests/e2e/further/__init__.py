"""Providers that the local provider does not speak: one module each, with a server and a driver for its client."""

import importlib
import pkgutil

from .base import Driver

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")


def drivers(parent=Driver):
    return [found for child in parent.__subclasses__() for found in [child, *drivers(child)] if found.kind]
