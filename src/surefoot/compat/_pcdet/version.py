"""`pcdet.version`, which OpenPCDet's `setup.py` writes."""

__all__ = ["__version__"]

__version__ = "0.6.0+unbuilt"
