"""Pruning: a score, a pattern, a budget and a ramp."""
