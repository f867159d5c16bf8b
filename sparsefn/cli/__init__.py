"""The `sparsefn` command."""
