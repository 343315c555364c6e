"""What it costs to build Llama at 70B's sizes for ATB on 8 ranks, beside the 30-layer llama_model on one device."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

from compile_and_verify import GRAPHC, run, show

from graphc.verifier.bench.worker.timing import interleaved, machine

LLAMA_70B = {
    "depth": 80,
    "hidden": 8192,
    "heads": 64,
    "kv_heads": 8,
    "intermediate": 28672,
    "vocab": 128256,
    "rope_theta": 500000,
    "tied": "false",
}


def main() -> None:
    print(machine())
    sizes = [f"--param={name}={value}" for name, value in LLAMA_70B.items()]
    for spec in ("llama_prefill", "llama_decode"):
        with tempfile.TemporaryDirectory() as large, tempfile.TemporaryDirectory() as small:
            build = partial(run, *GRAPHC, "build", "--target", "atb", "-o")
            builds = {
                "70B": partial(build, large, spec, *sizes, "--tensor-parallel", "8"),
                "llama_model": partial(build, small, "llama_model"),
            }
            show(f"building {spec} at 70B on 8 ranks over llama_model", interleaved(builds, turns=9), "below 2")
            written = sum(path.stat().st_size for path in Path(large).iterdir())
        *_, held = run(*GRAPHC, "check", spec, *sizes, "--tensor-parallel", "8").splitlines()
        print(f"  it wrote {written / 1e6:.1f} MB; {held}")


if __name__ == "__main__":
    main()
