"""Greedy text from a real checkpoint, as `graphc generate` gives it, but for several prompts and with the token ids.

    pip install huggingface_hub transformers
    python examples/generate.py --target atb "The capital of France is" "Once upon a time"

On `atb` it runs on the simulator, unless `--device npu` is given.
"""

from __future__ import annotations

import argparse

import graphc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="atb")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--tensor-parallel", type=int, default=1, metavar="N", help="SmolLM2's heads divide among 3")
    arguments = parser.parse_args()

    model = graphc.load(arguments.model, dtype=arguments.dtype)
    options = {"device": arguments.device, "tensor_parallel": arguments.tensor_parallel}
    if (arguments.target, arguments.device) == ("atb", "cpu"):
        print("ATB is simulated.")
    for prompt in arguments.prompts:
        tokens = [
            *graphc.generate(model, arguments.target, prompt, max_new_tokens=arguments.tokens, raw=True, **options)
        ]
        print(repr(prompt + "".join(token.text for token in tokens)), [token.id for token in tokens])


if __name__ == "__main__":
    main()
