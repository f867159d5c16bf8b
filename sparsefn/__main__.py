"""`python -m sparsefn`, which is the `sparsefn` command."""

from sparsefn.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
