"""Recipes: chains and schedules as YAML.

`load` reads our format and those of SparseML, llm-compressor and Neural Compressor.
"""

from sparsefn.recipes.loading import load
from sparsefn.recipes.recipe import Recipe, join
from sparsefn.recipes.schema import json_schema

__all__ = ["Recipe", "join", "json_schema", "load"]
