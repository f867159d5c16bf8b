"""Time sparsefn beside its peers: python -m benchmarks [section ...]"""

import argparse
import contextlib
import importlib
import os
import tempfile
from pathlib import Path

from benchmarks.workloads import LARGER, WORKLOADS

os.environ.update(NM_DISABLE_ANALYTICS="True", ORT_DISABLE_TELEMETRY="1")
# Each is imported when it is run, as no one environment has all the peers.
SECTIONS = {
    **{name: ("steps.run", name, "only") for name in {**WORKLOADS, **LARGER}},
    **{f"{name}-inputs": ("steps.with_inputs", name, "only") for name in WORKLOADS},
    **{f"{name}-attach": ("loops.run", name, "only") for name in {**WORKLOADS, **LARGER}},
    "selection": ("selection.run",),
    "memory": ("footprint.memory",),
    "cold": ("footprint.cold",),
    "oneshot-memory": ("footprint.oneshot", "data", "only"),
    "depth": ("footprint.depth",),
    "sweep": ("sweep.run",),
    "refresh": ("refresh.run", "only"),
    "formats": ("formats.run",),
    "w4a4": ("low_bits.run", "only"),
    "low-bits": ("low_bits.one_shot", "data", "only"),
    "w8a8": ("static.run", "data", "only"),
    "calibration": ("static.timing",),
    "language": ("language.run", "data", "only", "model"),
    "carry-over": ("carry_over.run", "data", "only"),
    "shift": ("carry_over.shift", "data", "only"),
    "streaming": ("streaming.run", "only"),
    "inference": ("inference.run", "data", "only"),
    "int8-speed": ("int8_speed.run", "data", "only"),
    "slimming": ("slimming.run", "data", "only"),
    "width": ("width.run", "data", "only"),
    "parity": ("parity.run", "data", "only"),
    "analysis": ("analysis.run",),
    "tuning": ("tuning.run", "data", "only"),
    "gguf": ("gguf.run", "data", "work", "only"),
    "scaling": ("scaling.run", "only"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [*WORKLOADS, "selection", "memory", "cold", "sweep", "refresh"]
    parser.add_argument("sections", nargs="*", default=usual, help=", ".join(SECTIONS))
    parser.add_argument("--only", action="append", help="only this contender or row (repeatable)")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("data"),
        help="a folder with sst-2/, wikitext-2/ and recipes/",
    )
    parser.add_argument(
        "--work",
        type=Path,
        default=Path("build/gguf"),
        help="where gguf keeps what it has measured",
    )
    parser.add_argument("--model", help="another language model for the section language")
    args = parser.parse_args()
    args.data, args.work = args.data.resolve(), args.work.resolve()
    os.environ["PYTHONPATH"] = str(
        Path(__file__).resolve().parents[1]
    )  # for sections that start processes
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    for name in args.sections:
        path, *given = SECTIONS[name]
        module, function = path.split(".")
        run = getattr(importlib.import_module(f"benchmarks.{module}"), function)
        # Some peers write logs where they run.
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            run(*(vars(args).get(key, key) for key in given))
