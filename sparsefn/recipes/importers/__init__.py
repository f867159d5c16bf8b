"""Translating the recipes of other libraries into our format."""
