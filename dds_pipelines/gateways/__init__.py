"""Copies ERP systems into staging tables, one tenant and fiscal year at a time."""

import lazy_loader

# The packages above import only what __init__.pyi lists. Each name is loaded on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
