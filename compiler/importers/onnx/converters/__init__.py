"""One converter for each ONNX op that is translated directly. Importing a module enters its converters in the table."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
