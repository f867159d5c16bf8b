"""Time sparsefn beside its peers: python -m benchmarks [section ...]"""

import argparse
from functools import partial

from benchmarks import footprint, refresh, selection, steps, sweep
from benchmarks.workloads import LARGER, WORKLOADS

if __name__ == "__main__":
    others = {
        "selection": selection.run,
        "memory": footprint.memory,
        "cold": footprint.cold,
        "sweep": sweep.run,
        "refresh": lambda: refresh.run(args.only),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join([*WORKLOADS, *others, *LARGER])
    parser.add_argument("sections", nargs="*", default=[*WORKLOADS, *others], help=names)
    parser.add_argument(
        "--only",
        action="append",
        help="time only this contender, or this row of refresh (repeatable)",
    )
    args = parser.parse_args()
    sections = {name: partial(steps.run, name, args.only) for name in {**WORKLOADS, **LARGER}}
    sections.update(others)
    if unknown := [name for name in args.sections if name not in sections]:
        parser.error(f"unknown section {unknown[0]!r}: choose from {names}")
    for name in args.sections:
        sections[name]()
