"""A shim that `import dgl` finds in a worker process. It replaces itself with the real package."""

import sys
from importlib import import_module

import_module("cmlp_dgl")  # installs DglFinder
del sys.modules[__name__]
import_module(__name__)
