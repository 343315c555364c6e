"""Builds the transformers library's model from a configuration, with no weight in memory."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ....errors import UnsupportedError
from ...torch.modules import blamed
from . import hooks

_COLUMNS, _ROWS = {"weight": 0, "bias": 0}, {"weight": 1}
_AXES_BY_STYLE = {"embedding_rowwise": {"weight": 0}, "embedding_colwise": {"weight": 1}}
_EXPERT_AXES = {"gate_up_proj": 1, "gate_up_proj_bias": 1, "up_proj": 1, "up_proj_bias": 1, "down_proj": 2}
"""In the spec's layout, `[experts, outputs, inputs]`. Each rank has a slice of every expert."""


@dataclass(frozen=True)
class Limit:
    """The model computes something else from this position on."""

    positions: int
    why: str


def empty_model(config: Any) -> Any:
    """The model on the meta device. Only the buffers that a checkpoint does not hold have values."""
    import transformers

    hooks.register()
    library: Any = transformers
    with blamed(f"the transformers library cannot build this {config.model_type} model"):
        with torch.device("meta"):
            model = library.AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
            )
        model.eval().requires_grad_(False)
        for tensor in model.state_dict(keep_vars=True).values():
            tensor._is_hf_initialized = True
        for module in model.modules():
            if unsaved := [name for name in module._non_persistent_buffers_set if module._buffers[name] is not None]:
                for name in unsaved:
                    buffer = module._buffers[name]
                    module._buffers[name] = torch.full(buffer.shape, _unknown(buffer), dtype=buffer.dtype)
        model.initialize_weights()  # this is how the library fills those buffers when it loads a checkpoint
    for module in model.modules():
        if isinstance(own := getattr(module, "config", None), library.PreTrainedConfig):
            own._attn_implementation = own._experts_implementation = hooks.NAME
    return model


def _unknown(tensor: Tensor) -> float:
    return float("nan") if tensor.is_floating_point() else 0


def add_biases(model: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Smoothing gives a bias to linears that the configuration has none for. True if there was such a one."""
    bare = [
        m for path, m in model.named_modules() if type(m) is nn.Linear and m.bias is None and f"{path}.bias" in shapes
    ]
    for module in bare:
        module.bias = nn.Parameter(torch.empty(module.out_features, device="meta"), requires_grad=False)
    return bool(bare)


def give_placeholders(model: nn.Module) -> None:
    """Each weight becomes one number on the CPU, seen in the weight's shape. Constants made beside it keep values."""
    made: dict[int, Tensor] = {}
    for module in model.modules():
        for section in (module._parameters, module._buffers):
            for name, old in section.items():
                if old is not None and old.is_meta:
                    new = torch.full((), _unknown(old), dtype=old.dtype).expand(old.shape)
                    new = nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new
                    section[name] = made.setdefault(id(old), new)  # type: ignore[assignment]


def layer_stack(model: Any) -> tuple[str, nn.ModuleList]:
    """The decoder's list of modules that holds the most weights, and its path."""
    stacks = [(path, each) for path, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each)]
    own = set(model.get_decoder().modules())
    if not stacks:
        raise UnsupportedError(f"{type(model).__name__} has no list of layers")
    return max(stacks, key=lambda stack: (stack[1] in own, sum(weight.numel() for weight in stack[1].parameters())))


def freeze_ropes(model: nn.Module) -> Limit | None:
    """A rope that changes its frequencies with the length keeps its first ones. Gives the positions that they serve."""
    limits = []
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in kinds.items() if isinstance(kinds, Mapping) else [(None, kinds)]:
            if not isinstance(kind, str) or not (kind == "longrope" or "dynamic" in kind):
                continue
            config: Any = module.config
            settings = config.rope_parameters if layer_type is None else config.rope_parameters[layer_type]
            count = settings["original_max_position_embeddings"] if kind == "longrope" else module.original_max_seq_len
            limits.append(Limit(int(count), f"the model's {kind} rope changes its frequencies"))  # type: ignore[arg-type]
            frozen: Any = "default" if layer_type is None else {**module.rope_type, layer_type: "default"}  # type: ignore[dict-item]
            module.rope_type = frozen
    return min(limits, key=lambda limit: limit.positions, default=None)


def shard_axes(model: Any) -> dict[str, int]:
    """For each weight that the model's own plans divide among ranks, the axis."""
    plan, axes = {**(getattr(model, "ep_plan", None) or {}), **(model.tp_plan or {})}, {}
    weights = dict(model.named_parameters(remove_duplicate=False))
    for name in weights:
        pattern = re.sub(r"\.\d+\.", ".*.", name)
        module, _, own = pattern.rpartition(".")
        style = plan.get(module, "")
        if pattern in plan and own in _EXPERT_AXES:
            axes[name] = _EXPERT_AXES[own]
        elif own in (found := _axes_of(style)):
            axes[name] = found[own]
    by_tensor = {id(weights[name]): axis for name, axis in reversed(axes.items())}  # tied weights are divided alike
    return {name: by_tensor[id(weight)] for name, weight in weights.items() if id(weight) in by_tensor}


def _axes_of(style: str) -> Mapping[str, int]:
    return _AXES_BY_STYLE.get(style) or (_COLUMNS if "colwise" in style else _ROWS if "rowwise" in style else {})


def kept_in_float32(model: Any) -> set[str]:
    """The weights that the library never rounds to half precision."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return {key for key in model.state_dict() if any(re.search(each.replace("*", ".*"), key) for each in patterns)}
