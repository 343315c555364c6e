"""What it costs to import DeepSeek-V3 and Qwen3-235B from config.json alone, and to build them for ATB on 8 ranks."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import transformers
from compile_and_verify import GRAPHC, show

from graphc.verifier.bench.worker.timing import interleaved, machine

YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "rope_theta": 10000.0}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MODELS = {
    # The library's defaults are this model's sizes.
    "DeepSeek-V3": transformers.DeepseekV3Config(
        dtype="bfloat16", max_position_embeddings=163840, rope_parameters=YARN
    ),
    "Qwen3-235B-A22B": transformers.Qwen3MoeConfig(
        dtype="bfloat16",
        hidden_size=4096,
        intermediate_size=12288,
        moe_intermediate_size=1536,
        num_hidden_layers=94,
        num_attention_heads=64,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        max_position_embeddings=40960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    ),
}


def measured(peaks: list[float], *command: str) -> None:
    """Runs the command, and adds its largest resident size in GiB to `peaks`."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this failed: {' '.join(command)}")
    peaks.append(usage.ru_maxrss / 2**20)


def main() -> None:
    print(machine())
    for name, config in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            model, out, peaks = Path(scratch, "model"), Path(scratch, "out"), list[float]()
            config.save_pretrained(model)
            build = ("build", str(model), "--target", "atb", "--tensor-parallel", "8", "-o", str(out))
            commands = {
                name: partial(measured, peaks, *GRAPHC, *build),
                "imports": partial(measured, [], sys.executable, "-c", "import torch, transformers"),
            }
            title = f"importing {name} and building its three specs, over `import torch, transformers`"
            show(title, interleaved(commands, turns=3), "below 20")
            print(f"  at most {max(peaks):.2f} GiB resident (aim: below 2)")


if __name__ == "__main__":
    main()
