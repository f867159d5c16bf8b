"""Time sparsefn beside its peers: python -m benchmarks [section ...]"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks import (
    carry_over,
    footprint,
    formats,
    inference,
    language,
    low_bits,
    refresh,
    selection,
    static,
    steps,
    streaming,
    sweep,
)
from benchmarks.contenders import with_activations
from benchmarks.workloads import LARGER, WORKLOADS

if __name__ == "__main__":
    others = {
        "selection": selection.run,
        "memory": footprint.memory,
        "cold": footprint.cold,
        "sweep": sweep.run,
        "refresh": lambda: refresh.run(args.only),
        "formats": formats.run,
        "w4a4": lambda: low_bits.run(args.only),
        "w8a8": lambda: static.run(args.data, args.only),
        "calibration": static.timing,
        "language": lambda: language.run(args.data, args.only),
        "carry-over": lambda: carry_over.run(args.data, args.only),
        "streaming": streaming.run,
        "inference": lambda: inference.run(args.data, args.only),
        **{
            f"{name}-inputs": lambda name=name: steps.run(name, args.only, with_activations)
            for name in WORKLOADS
        },
    }
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join([*WORKLOADS, *others, *LARGER])
    parser.add_argument(
        "sections",
        nargs="*",
        default=[*WORKLOADS, "selection", "memory", "cold", "sweep", "refresh"],
        help=names,
    )
    parser.add_argument(
        "--only",
        action="append",
        help="time only this contender, or this row of refresh (repeatable)",
    )
    parser.add_argument(
        "--data", type=Path, default=Path("data"), help="a folder with sst-2/ and wikitext-2/"
    )
    args = parser.parse_args()
    sections = {name: partial(steps.run, name, args.only) for name in {**WORKLOADS, **LARGER}}
    sections.update(others)
    if unknown := [name for name in args.sections if name not in sections]:
        parser.error(f"unknown section {unknown[0]!r}: choose from {names}")
    for name in args.sections:
        sections[name]()
