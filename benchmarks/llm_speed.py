"""Language models on the relax target: beside llama.cpp at equal weight widths, and experts beside a dense model.

Each row runs in a process of its own. Both sides read the same tokens, give only the last logits, and sample nothing.
The first run writes and compiles the models, which takes some minutes.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

import torch
from cpu_peers import decoders, ggml_models, limits
from cpu_speed import in_new_process, show_header, show_row

from graphc.verifier.bench.worker.timing import interleaved, machine, usable_cores

PROMPTS = {"smollm2": 512, "llama_1b": 128, "experts": 128}
"""The default length of each model's prompt."""
NEW_TOKENS = 16
GGUF_TYPES = {16: "F16", 8: "Q8_0", 4: "Q4_0"}
LARGEST_ERROR = {16: 0.01, 8: 0.25, 4: 0.9}
"""Of the logits, by the bits of the weights. Unrelated logits have an error of 1.4."""
EXPERT_SCHEMES = ("float16", "w8a8", "w4a16")
PHASES = ("prompt", "decode")


def sides(name: str, scheme: str, length: int, threads: int) -> list[tuple[object, list]]:
    """Relax and what it is compared with, each with the float32 logits after the prompt and after the last token."""

    def side(kind: type, model: str, form: str, *settings: object) -> tuple[object, list]:
        tokens, logits = decoders.reference(model, length + NEW_TOKENS)
        return kind(model, form, tokens[:length], tokens[length:], threads, *settings), logits[[-1 - NEW_TOKENS, -1]]

    gguf_type = GGUF_TYPES[decoders.SCHEMES[scheme].bits]
    if name == "experts":
        return [side(decoders.Relax, model, scheme) for model in (name, "dense")]
    # Flash attention makes llama.cpp faster on a prompt, and slower in decode. Each phase gets the faster setting.
    others = [side(ggml_models.LlamaCpp, name, gguf_type, flash) for flash in (True, False)]
    return [side(decoders.Relax, name, scheme), *others]


def race(name: str, scheme: str, length: int, threads: int, rounds: int) -> dict[str, object]:
    found = {"bytes": [], "errors": []}
    contenders = sides(name, scheme, length, threads)
    for contender, expected in contenders:
        contender.load()
        # A constant added to the logits changes no probability, so it is taken out.
        pairs = [(getattr(contender, phase)().float(), right) for phase, right in zip(PHASES, expected, strict=True)]
        error = max(float((logits - right).std() / right.std()) for logits, right in pairs)
        if not error < LARGEST_ERROR[decoders.SCHEMES[scheme].bits]:
            raise RuntimeError(f"{name}, {scheme}: the logits of {type(contender).__name__} are off by {error:.1%}")
        found["errors"].append(error)
        found["bytes"].append(contender.bytes_read() + cache_bytes(name, length + NEW_TOKENS // 2))
    for phase in PHASES:
        times = interleaved({n: getattr(contender, phase) for n, (contender, _) in enumerate(contenders)}, rounds)
        own = times.pop(0)
        other = min(times.values(), key=lambda each: each.median.value)
        found[phase] = own.median.value, other.median.value, other.over(own).value
    return found | {key: found[key][:2] for key in ("bytes", "errors")}


def cache_bytes(name: str, tokens: int) -> int:
    """Both sides hold keys and values in float16."""
    config = decoders.config_of(name)
    return 4 * tokens * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]


def prompt_operations(name: str, tokens: int) -> int:
    """Twice the multiply-adds of a dense model, with causal attention and one row of logits."""
    config = decoders.config_of(name)
    hidden, queries = config["hidden_size"], config["num_attention_heads"] * config["head_dim"]
    layer = hidden * (2 * queries + 2 * config["num_key_value_heads"] * config["head_dim"])
    layer += 3 * hidden * config["intermediate_size"] + tokens * queries
    return 2 * (tokens * config["num_hidden_layers"] * layer + hidden * config["vocab_size"])


def beside_llama_cpp(rows: list[tuple[str, str, int]], run: Callable, peak: float, bandwidth: float) -> None:
    print(ggml_models.features())
    print(
        "With Q8_0 and Q4_0, llama.cpp rounds activations to int8 by blocks of 32. Relax does so only in the 'a8' rows,"
    )
    print("by token. Each pair of figures is relax's, then llama.cpp's. The error is against float32 transformers.")
    speeds = ("Prompt, tokens/s", "Ratio", "Share of FMA peak", "Decode, tokens/s", "Ratio", "MB a token")
    show_header("Model, prompt", "Weights", *speeds, "Share of bandwidth", "Error of the logits")
    for name, scheme, length in rows:
        found = run(name, scheme, length)
        (*prompt, on_prompt), (*decode, on_decode) = found["prompt"], found["decode"]
        rates = [NEW_TOKENS / seconds for seconds in decode]
        show_row(
            f"{name}, {length}",
            f"{scheme}, {GGUF_TYPES[decoders.SCHEMES[scheme].bits]}",
            ", ".join(f"{length / seconds:.0f}" for seconds in prompt),
            f"{on_prompt:.2f}",
            ", ".join(f"{prompt_operations(name, length) / seconds / peak:.0%}" for seconds in prompt),
            ", ".join(f"{rate:.1f}" for rate in rates),
            f"{on_decode:.2f}",
            ", ".join(f"{size / 1e6:.0f}" for size in found["bytes"]),
            ", ".join(f"{size * rate / bandwidth:.0%}" for size, rate in zip(found["bytes"], rates, strict=True)),
            ", ".join(f"{error:.1%}" for error in found["errors"]),
        )


def beside_dense(rows: list[tuple[str, str, int]], run: Callable, bandwidth: float) -> None:
    print(
        "\n8 of 64 experts, then a dense model of that active size. A ratio is the time of the first over the second."
    )
    show_header("Weights", "Decode, ms a token", "Ratio", "MB a token", "Share of bandwidth", "Ratio on the prompt")
    for row in rows:
        found = run(*row)
        steps = [seconds / NEW_TOKENS for seconds in found["decode"][:2]]
        show_row(
            row[1],
            ", ".join(f"{step * 1e3:.2f}" for step in steps),
            f"{1 / found['decode'][2]:.2f}",
            ", ".join(f"{size / 1e6:.0f}" for size in found["bytes"]),
            ", ".join(f"{size / step / bandwidth:.0%}" for size, step in zip(found["bytes"], steps, strict=True)),
            f"{1 / found['prompt'][2]:.2f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    words = [*PROMPTS, *decoders.SCHEMES]
    parser.add_argument("words", nargs="*", metavar="WORD", help=f"any of {', '.join(words)} (default: all)")
    parser.add_argument("--prompt", type=int, choices=range(1, 2033), metavar="TOKENS")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--prepare", action="store_true", help="write and compile the models, and time nothing")
    options = parser.parse_args()
    for word in set(options.words) - set(words):
        parser.error(f"'{word}' is not one of {', '.join(words)}")
    names, schemes = ([w for w in each if w in options.words] for each in (PROMPTS, decoders.SCHEMES))
    rows = [
        (name, scheme, options.prompt or PROMPTS[name])
        for name in names or PROMPTS
        for scheme in schemes or (EXPERT_SCHEMES if name == "experts" else decoders.SCHEMES)
    ]
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ["TVM_NUM_THREADS"] = str(options.threads)
    if options.prepare:
        for row in rows:
            sides(*row, options.threads)
        return

    def run(*row: object) -> dict[str, object]:
        return in_new_process(race, *row, options.threads, options.rounds)

    torch.set_num_threads(options.threads)
    peak, bandwidth = limits.measure()
    print(f"{machine()}; {options.threads} thread(s)")
    print(f"FMA peak {peak / 1e9:.0f} GFLOP/s, memory reads {bandwidth / 1e9:.1f} GB/s")
    if dense := [row for row in rows if row[0] != "experts"]:
        beside_llama_cpp(dense, run, peak, bandwidth)
    if experts := [row for row in rows if row[0] == "experts"]:
        beside_dense(experts, run, bandwidth)


if __name__ == "__main__":
    main()
