"""Trains neural audio codecs on clusters. `__init__.pyi` lists the whole public API."""

import lazy_loader

__version__ = "0.3.0"
# Each name is imported on first use, so that the command line starts at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
