"""Which block of a model a leaf is in, by its name."""

import re


def block_of(name: str) -> str:
    """A leaf's name up to its first number, such as "model.layers.3."."""
    found = re.match(r"(.*?\.)?\d+\.", name)
    return found[0] if found else name
