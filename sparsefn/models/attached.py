"""Keeping the chain of `sf.attach` out of work that brings its own weights.

An attached model runs on a view of its parameters. A finalized tree is that view already, and applying it
again would add adapters twice. These are the points at which the two meet.
"""

from __future__ import annotations

import contextvars
import weakref

from torch import nn

from sparsefn.base.trees import Leaves

running_on: contextvars.ContextVar[Leaves | None] = contextvars.ContextVar("weights", default=None)
"""The leaves that a pure function was given. A model that holds them computes no view of its own."""

AFTER_COPY = -1
"""In the `memo` of a deep copy that must be an ordinary module: a list of functions to call at its end."""

reworking: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The attached models whose view does more than round, so that a second one would change them again."""
