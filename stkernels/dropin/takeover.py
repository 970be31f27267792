"""The import path of the constructor in models that version 0.1.0 pickled."""

from .patching import create_patched_instance as _new

__all__ = ["_new"]
