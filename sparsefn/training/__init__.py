"""The tuned training step."""
