"""One module a family, each with a list `SPECS`."""

from importlib import import_module
from pkgutil import iter_modules

SPECS = {
    spec.name: spec
    for module in iter_modules(__path__)
    for spec in import_module(f"{__name__}.{module.name}").SPECS
}
