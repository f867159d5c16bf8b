"""Re-exports `call` for the modules that write recipes."""

from sparsefn.recipes.documents import call

__all__ = ["call"]
