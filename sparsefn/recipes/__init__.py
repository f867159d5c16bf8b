"""Recipes: chains and schedules as YAML, in our format or in SparseML's and Neural Compressor's."""

from sparsefn.recipes.loading import load
from sparsefn.recipes.recipe import Recipe, join
from sparsefn.recipes.schema import json_schema

__all__ = ["Recipe", "join", "json_schema", "load"]
