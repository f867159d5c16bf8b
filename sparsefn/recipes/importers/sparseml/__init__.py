"""The importer for SparseML: its variables and stages, and its tagged modifiers."""
