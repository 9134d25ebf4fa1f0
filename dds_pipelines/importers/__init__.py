"""Full snapshots, delivered as files, kept as SCD2 history tables."""

import lazy_loader

# The packages above import only what __init__.pyi lists. Each name is loaded on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
