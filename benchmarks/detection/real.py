"""Plants faults in real models of the transformers library, and tabulates which dumps of them graphc fails.

An honest dump is verified whole. A faulty layer is verified with `nodes=`, since the layers before it are the honest
ones. The expected output is worked out once for each model and dtype. Arguments are patterns of models or dtypes.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from models import DTYPES
from recorded import MiniLM, Recorded, SmolLM2
from torch import Tensor

import graphc
from graphc.verifier.data.variants import Data
from graphc.verifier.judge.tensors import EndToEnd

MUST_BE_FOUND = 0.05
"""From layer outputs, a fault that moves the median token of its layer by this share must be found in that layer."""
Planted = contextlib.AbstractContextManager[object]


class Fault(NamedTuple):
    name: str
    tensor: str
    """The first recorded tensor that it changes."""
    plant: Callable[[Recorded, int, float], Planted]
    tuned: bool = False
    """Its strength, the last argument of `plant`, is set so that it moves the median token just enough."""


def changed(name: str, tensor: str, change: Callable[[Tensor, float], Tensor], tuned: bool = False) -> Fault:
    def plant(model: Recorded, layer: int, strength: float) -> Planted:
        return model.changing(layer, model.sites[tensor], lambda x: change(x.float(), strength).to(x.dtype))

    return Fault(name, tensor, plant, tuned)


def zeroed(x: Tensor, start: float, stop: float) -> Tensor:
    return x.index_fill(-1, torch.arange(int(start * x.shape[-1]), int(stop * x.shape[-1])), 0)


def noisy(x: Tensor, strength: float) -> Tensor:
    return x * (1 + strength * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)))


def rescaled(model: Recorded, layer: int, strength: float) -> Planted:
    scale = model.layers[layer].get_submodule(model.attention).scaling
    return model.setting(layer, model.attention, "scaling", scale * (1 + strength))


def unmasked(model: Recorded, layer: int, _: float) -> Planted:
    def attend_to_all(_: object, given: tuple, named: dict) -> tuple[tuple, dict]:
        return given, named | {"attention_mask": None, "is_causal": False}

    return model.layers[layer].get_submodule(model.attention).register_forward_pre_hook(attend_to_all, with_kwargs=True)


def in_place_of(tensor: str, function: Callable[[Tensor], Tensor]) -> Callable[[Recorded, int, float], Planted]:
    return lambda model, layer, _: model.setting(layer, model.sites[tensor].module, "forward", function)


def as_tf32(model: Recorded) -> contextlib.ExitStack:
    """Every linear layer truncates its factors, as a device with TF32 may."""

    def cut(x: Tensor) -> Tensor:
        return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)

    stack = contextlib.ExitStack()
    for layer, block in enumerate(model.layers):
        for name, m in ((name, m) for name, m in block.named_modules() if isinstance(m, torch.nn.Linear)):
            product = lambda x, m=m: torch.nn.functional.linear(cut(x), cut(m.weight), m.bias)  # noqa: E731
            stack.enter_context(model.setting(layer, name, "forward", product))
    return stack


FAULTS = [
    changed("a third of the heads dead", "merged", lambda x, _: zeroed(x, 1 / 3, 2 / 3)),
    changed("part of one head dead", "merged", lambda x, _: zeroed(x, 0, 1 / 12)),
    changed("attention one token late", "merged", lambda x, _: x.roll(1, -2)),
    Fault("attention scale 25% high", "merged", lambda model, layer, _: rescaled(model, layer, 0.25)),
    Fault("attention mask ignored", "merged", unmasked),
    Fault("ReLU as the activation", "activated", in_place_of("activated", torch.relu)),
    Fault("quick GELU as the activation", "activated", in_place_of("activated", lambda x: x * (1.702 * x).sigmoid())),
    changed("last 3% of the MLP dead", "activated", lambda x, _: zeroed(x, 0.97, 1)),
    changed("last 3 columns unwritten", "mlp_out", lambda x, _: zeroed(x, 1 - 2.9 / x.shape[-1], 1)),
    changed("norm 10% high", "mlp_in", lambda x, _: x * 1.1),
    Fault("attention scale high, tuned to 5%", "merged", rescaled, tuned=True),
    changed("MLP output high, tuned to 5%", "mlp_out", lambda x, strength: x * (1 + strength), tuned=True),
    changed("noise in attention, tuned to 5%", "attention_out", noisy, tuned=True),
    changed("layer output high, tuned to 5%", "y", lambda x, strength: x * (1 + strength), tuned=True),
]


def with_fault(model: Recorded, honest: dict, fault: Fault, layer: int) -> tuple[dict[str, Tensor], float]:
    """The tensors, and the share by which the fault moves the median token of the layer's output."""
    name, strength = model.name_of(layer, "y"), 0.1
    for _ in range(6):
        with fault.plant(model, layer, strength):
            tensors = model.record()
        right, wrong = honest[name].float(), tensors[name].float()
        moved = float(((wrong - right).norm(dim=-1) / right.norm(dim=-1)).median())
        if not fault.tuned or MUST_BE_FOUND <= moved < 1.1 * MUST_BE_FOUND:
            break
        strength *= min(1.05 * MUST_BE_FOUND / moved, 10)
    return tensors, moved


def verified(model: Recorded, tensors: dict[str, Tensor], **options: object) -> dict:
    report = graphc.verify(model.graph, weights=model.weights, inputs=model.inputs, against=tensors, **options)
    return report.to_dict()["results"][0]


def first_wrong(model: Recorded, tensors: dict[str, Tensor], layer: int) -> str | None:
    with mock.patch("graphc.verifier.judge.tensors.MOST_EXPLAINED", 0):  # the table has no use for causes
        findings = verified(model, tensors, nodes=f"layers.{layer}.*")["nodes"]
    return next((finding["tensor"] for finding in findings if finding["status"] == "failed"), None)


def honest_row(model: Recorded, label: str, counts: Counter[str], **options: object) -> str:
    """For each dump: the verdict, the largest RMS error in yardsticks, and the median error that is allowed."""
    tensors, cells = model.record(), []
    for dump in (tensors, model.layer_outputs(tensors), {model.output: tensors[model.output]}):
        result = verified(model, dump, **options)
        findings = [f for f in (*result["nodes"], *result["end_to_end"]) if f["allowed_error"]]
        allowed = torch.tensor([f["allowed_error"] for f in findings]).median()
        cells.append(f"{result['status']}, {max(f['rms_yardsticks'] for f in findings):.2f}, {allowed:.2g}")
        counts.update({"honest": 1, "alarms": result["status"] == "failed"})
    print(label, *cells, sep=" | ", file=sys.stderr)
    return f"| {label} | {' | '.join(cells)} |"


def print_faults(model: Recorded, label: str, counts: Counter[str]) -> None:
    honest = model.record()
    data = Data(model.graph, model.weights, model.inputs, 0, random_state=False)
    expected = EndToEnd(data, data.variants[0], lambda: None)
    for number, fault in enumerate(FAULTS):
        found, moves = Counter[str](), []
        for layer in model.faulty_layers[number % 2 :: 2]:
            tensors, moved = with_fault(model, honest, fault, layer)
            in_layer = first_wrong(model, model.layer_outputs(tensors), layer) == model.name_of(layer, "y")
            found["tensors"] += first_wrong(model, tensors, layer) == model.name_of(layer, fault.tensor)
            found["layers"] += in_layer
            found["output"] += expected.judge({model.output: tensors[model.output]}, None)[0].status == "failed"
            counts.update({"large": moved >= MUST_BE_FOUND, "missed": moved >= MUST_BE_FOUND and not in_layer})
            moves.append(f"{moved:.1%}" + "*" * (not in_layer))
        counts.update({"faults": len(moves)} | {f"{label}: {dump}": found[dump] for dump in found})
        print(f"| {label} | {fault.name} | {' '.join(moves)} | {' | '.join(map(str, found.values()))} |", flush=True)


def main(patterns: list[str]) -> int:
    transformers.logging.disable_progress_bar()
    counts, honest = Counter[str](), []
    print("| model | fault | median token moved, in each layer (* not found) | every tensor | layer outputs | output |")
    print("|---|---|---|---|---|---|")
    for kind, dtype in itertools.product((SmolLM2, MiniLM), DTYPES):
        if all(re.search(pattern, label := f"{kind.__name__} {dtype}") for pattern in [*patterns, ""]):
            honest.append(honest_row(kind(dtype, "eager"), f"{label}, eager attention", counts))
            honest.append(honest_row(model := kind(dtype), f"{label}, fused attention", counts))
            if dtype == "float32":
                with as_tf32(model):
                    honest.append(honest_row(model, f"{label} as TF32, allowed", counts, allow_tf32=True))
            print_faults(model, label, counts)
    print("\n| honest run | every tensor | layer outputs | output |\n|---|---|---|---|", *honest, "", sep="\n")
    print(*(f"{key}: {count}" for key, count in counts.items() if ":" in key), sep="\n")
    print(f"Of {counts['faults']} faults, {counts['large']} move the median token by 5% or more,", end=" ")
    print(f"and layer outputs miss {counts['missed']} of those.")
    print(f"{counts['alarms']} of {counts['honest']} honest dumps fail.")
    return int(counts["missed"] + counts["alarms"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
