"""Greedy text generation with a real Llama checkpoint: prefill, then decode over the caches that it filled.

    pip install huggingface_hub transformers
    python examples/generate.py --target atb "The capital of France is" "Once upon a time"

On `atb` it runs on the simulator, unless `--device npu` is given.
"""

from __future__ import annotations

import argparse

import torch

import graphc

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS, BLOCK_SIZE = 128, 16  # the shipped specs' defaults


def compile_llama(target: str, dtype: str, device: str = "cpu", ranks: int = 1) -> tuple[graphc.Model, graphc.Model]:
    graph = graphc.load("llama_prefill", dtype=dtype)
    prefill = graphc.compile(graph, target, f"hf:{CHECKPOINT}", device, tensor_parallel=ranks)
    decode = graphc.compile(graphc.load("llama_decode", dtype=dtype), target, device=device, share=prefill)
    return prefill, decode


def generate(prefill: graphc.Model, decode: graphc.Model, prompts: list[list[int]], count: int) -> list[list[int]]:
    """The next `count` tokens of each prompt."""
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    blocks_each = -(-(int(lengths.max()) + count) // BLOCK_SIZE)
    block_tables = torch.randperm(BLOCKS)[: len(prompts) * blocks_each].view(len(prompts), blocks_each)

    def slots(sequences: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return block_tables[sequences, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE

    sequences = torch.arange(len(prompts))
    positions = torch.cat([torch.arange(len(prompt)) for prompt in prompts])
    logits = prefill(
        input_ids=[token for prompt in prompts for token in prompt],
        position_ids=positions,
        seq_len=lengths,
        slots=slots(sequences.repeat_interleave(lengths), positions),
    )["logits"]
    tokens = [logits.cpu()[lengths.cumsum(0) - 1].argmax(-1)]
    for step in range(count - 1):
        logits = decode(
            input_ids=tokens[-1],
            position_ids=lengths + step,
            block_tables=block_tables,
            context_lens=lengths + step + 1,
            slots=slots(sequences, lengths + step),
        )["logits"]
        tokens.append(logits.cpu().argmax(-1))
    return torch.stack(tokens, 1).tolist()


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--target", default="atb")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--tensor-parallel", type=int, default=1, metavar="N", help="SmolLM2's heads divide among 3")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    prefill, decode = compile_llama(arguments.target, arguments.dtype, arguments.device, arguments.tensor_parallel)
    print(decode)
    generated = generate(prefill, decode, tokenizer(arguments.prompts)["input_ids"], arguments.tokens)
    for prompt, tokens in zip(arguments.prompts, generated, strict=True):
        print(repr(prompt + tokenizer.decode(tokens)))


if __name__ == "__main__":
    main()
