"""Puts the quantised ops in place of the float ones, wherever the checkpoint has a quantised tensor."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .... import dims, ops
from ....dims import Size
from ....dtypes import F32, I8, I32, DType
from ....errors import GraphcError, UnsupportedError, listing
from ....ir import Node, Value
from ....manifest import ENTRY
from ...base import Quantization, Scheme
from ...to_spec.naming import output_names
from ...to_spec.precision import WideType
from ...translate.builder import GraphBuilder
from ..keys import Place
from .across import Attend, AttendInt8
from .weights import Weight

_FORMS = ("bits", "groups", "activations", "levels", "weight_only", "ordered", "has_bias")
_CACHE = ("scale", "zero")


class Schemes:
    """What a checkpoint's description says of each tensor of the model, by the model's own names."""

    def __init__(self, described: Quantization | None, places: Mapping[str, Place], experts: Mapping[str, int]) -> None:
        """`experts` has the length of each tensor's first axis."""
        self.linears: dict[str, Scheme] = {}
        self.smoothed: set[str] = set()
        """The weights of the norms that have a bias."""
        self.caches: dict[str, tuple[str, int]] = {}
        """By the path of the attention: its prefix in the checkpoint, and the width of its scales."""
        for key, place in places.items() if described else ():
            assert described is not None
            turns = map(str, range(experts[key])) if place.stack else [ENTRY]
            owners = [each.replace(ENTRY, turn).removesuffix(".weight") for turn in turns for each in place.keys]
            found = [described.linears.get(owner) for owner in owners]
            if any(found):
                if len({_form(each) for each in found}) > 1 or len({each.input_key for each in found if each}) > 1:
                    raise UnsupportedError(
                        f"{listing(owners, 3)} form one tensor in the model, but are quantised in different ways"
                    )
                self.linears[key] = described.linears[owners[0]]
            self.smoothed.update([key] * (owners[0] in described.norm_biases))
            if (attention := owners[0].rpartition(".")[0]) in described.caches:
                self.caches[key.rsplit(".", 2)[0]] = attention, described.caches[attention]

    def of_input(self, key: str) -> Hashable:
        """Two linears may be fused if this is the same."""
        return (scheme := self.linears.get(key)) and (_form(scheme), scheme.input_key)

    def of_layer(self, path: str) -> Hashable:
        """Two layers may share their lines if this is the same."""
        linears = {key: each for key, each in self.linears.items() if key.startswith(f"{path}.")}
        inputs = [each.input_key for each in linears.values()]
        traits: list[tuple[str, Any]] = [
            (k, (_form(each), inputs.index(each.input_key))) for k, each in linears.items()
        ]
        traits += [(key, True) for key in sorted(self.smoothed)] + [(k, width) for k, (_, width) in self.caches.items()]
        return tuple((key.removeprefix(path), trait) for key, trait in traits if key.startswith(f"{path}."))

    def places(self, own: Mapping[str, Place]) -> dict[str, Place]:
        """Those of the tensors that quantising adds. Each is named as the float tensor, with its suffix after it."""

        def beside(key: str, suffix: str, count: int | None = None) -> tuple[str, Place]:
            keys = tuple(re.sub(r"\.weight$", suffix, each) for each in own[key].keys[:count])
            return key + suffix, Place(keys, own[key].stack)

        found = dict(beside(key, ".bias") for key in self.smoothed)
        for key in self.linears:
            found.update(beside(key, f".quant.{word}") for word in ("weight", "scale", "zero", "int_bias"))
            found.update(beside(key, f".quant.{word}", 1) for word in ("order", "input_scale", "input_offset"))
        for path, (prefix, _) in self.caches.items():
            found |= {f"{path}.kv.{word}": Place(tuple(f"{prefix}.quant.{x}_{word}" for x in "kv")) for word in _CACHE}
        return found


def _form(scheme: Scheme | None) -> Hashable:
    return scheme and tuple(getattr(scheme, name) for name in _FORMS)


def with_quantized_ops(old: GraphBuilder, schemes: Schemes, weights: dict[str, Weight], places: Any) -> GraphBuilder:
    """Call it once the wide tensors are settled. `weights` gains the new ones."""
    rewriter, left = _Rewriter(old, schemes, weights), dict(schemes.caches)
    nodes = old.live_nodes()
    for node, name in zip(nodes, output_names(nodes, [node.name for node in nodes], {}), strict=True):
        rewriter.add(node)
        if rewriter.g.nodes[-1] is not node:  # its result keeps the name that it has in the float model
            old.labels.setdefault(node.outputs[0].name, name)
    g = rewriter.g
    g.outputs = old.outputs
    for node in g.live_nodes():
        left.pop(node.name if isinstance(node.op, AttendInt8) else "", None)
        for key in (key for x in node.inputs if x.name in weights for key in weights[x.name].members):
            if key in schemes.linears or (key in schemes.smoothed and not isinstance(node.op, ops.RmsNorm)):
                raise UnsupportedError(
                    f"{places[key].keys[0]} is quantised or smoothed, "
                    f"but the {node.op.name} that reads it needs the original float weight"
                )
    traced = {node.name for node in g.nodes}
    if unused := [path for path in left if path in traced]:
        raise UnsupportedError(
            f"{unused[0]} has an int8 cache, which cannot be combined with attention sinks or a latent cache"
        )
    return g


class _Rewriter:
    def __init__(self, old: GraphBuilder, schemes: Schemes, weights: dict[str, Weight]) -> None:
        self.g, self._schemes, self._weights = old.emptied(), schemes, weights
        self._inputs: dict[Hashable, Sequence[Value]] = {}
        """A quantised input, which several linears may read."""

    def add(self, node: Node) -> None:
        g, op = self.g, node.op
        g.path = node.name
        weight = self._stored(node.inputs[1]) if len(node.inputs) > 1 else None
        key = self._weights[weight.name].members[0] if weight else ""
        if weight and isinstance(op, ops.Linear | ops.ExpertLinear) and key in self._schemes.linears:
            self._finish(node, *self._product(node, weight, self._schemes.linears[key]))
        elif weight and isinstance(op, ops.RmsNorm) and key in self._schemes.smoothed:
            normed = g.add(replace(node, outputs=(g.unknown(node.outputs[0].type),)))[0]
            bias = self._part(weight, ".bias", F32, weight.shape, None)
            self._finish(node, ops.Add(), [normed, self._like(normed, bias)])
        elif type(op) is Attend and node.name in self._schemes.caches and len(node.inputs) == 3:
            self._finish(node, AttendInt8(**dict(op)), [*node.inputs, *self._cached(node)])
        else:
            g.add(node)

    def _stored(self, value: Value) -> Value | None:
        value = cast.inputs[0] if (cast := self.g.made_by(value, ops.Cast)) else value
        return value if value.name in self._weights else None

    def _finish(self, old: Node, op: ops.Op, operands: Sequence[Value]) -> None:
        self.g.add(replace(self.g.typed_node(op, *operands), outputs=old.outputs))

    def _wide(self, op: ops.Op, *operands: Value) -> Value:
        node = self.g.typed_node(op, *operands)
        return self.g.add(replace(node, outputs=(_as_wide(node.outputs[0]),)))[0]

    def _like(self, model: Value, x: Value) -> Value:
        """`x`, which has the default dtype, cast to the model's if that is wide."""
        return self._wide(ops.Cast(to=F32), x) if isinstance(model.type, WideType) else x

    def _new(self, label: str, dtype: DType, shape: Sequence[Size], weight: Weight) -> Value:
        value = self.g.weight(label, np.broadcast_to(np.int8(0), dims.concrete(tuple(shape), {})), dtype)
        self._weights[value.name] = weight
        return value

    def _part(self, of: Value, suffix: str, dtype: DType, shape: Sequence[Size], shard: int | None) -> Value:
        """A tensor that the checkpoint has beside that weight, or in its place. A scale is wide."""
        weight, word = self._weights[of.name], suffix.rpartition(".")[2]
        if weight.transpose:
            raise UnsupportedError(f"{weight.members[0]} is quantised, and the model uses it transposed")
        members = weight.members[:1] if word in ("order", "input_scale", "input_offset") else weight.members
        label = f"{self.g.labels[of.name].removesuffix('.weight')}.{word.replace('weight', 'packed')}"
        value = self._new(label, dtype, shape, Weight([key + suffix for key in members], False, shard))
        return _as_wide(value) if word.endswith("scale") else value

    def _product(self, node: Node, weight: Value, scheme: Scheme) -> tuple[ops.Op, list[Value]]:
        of_experts, shard = isinstance(node.op, ops.ExpertLinear), self._weights[weight.name].shard
        *rows, columns = weight.shape
        by_rows = shard if shard == len(rows) - 1 else None
        if of_experts and (scheme.ordered or scheme.activations == "static"):
            raise UnsupportedError(f"the experts in {node.name} each have their own input scale or column order")
        rest = list(node.inputs[2 : None if scheme.has_bias else 2 + of_experts])
        packed = self._part(weight, ".quant.weight", I8, [*rows, columns * scheme.bits // 8], shard)
        x = self._input(node.inputs[0], weight, scheme)
        if scheme.weight_only or scheme.activations == "float":
            shape, axis = [*rows, scheme.groups], shard if scheme.groups > 1 else by_rows
            scale, zero = (
                self._part(weight, f".quant.{w}", kind, shape, axis) for w, kind in (("scale", F32), ("zero", I8))
            )
            kind = ops.ExpertWeightOnlyLinear if of_experts else ops.WeightOnlyLinear
            return kind(bits=scheme.bits), [*x, packed, scale, zero, *rest]
        scale = self._part(weight, ".quant.scale", F32, rows, by_rows)
        if scheme.activations == "dynamic":
            return (ops.ExpertDynamicLinear if of_experts else ops.DynamicLinear)(dtype=F32), [*x, packed, scale, *rest]
        operands = [*x, packed, scale, self._part(weight, ".quant.int_bias", I32, rows, by_rows)]
        if not rest:
            return ops.StaticLinear(dtype=F32), operands
        add = self._wide if isinstance(node.outputs[0].type, WideType) else self.g
        return ops.Add(), [add(ops.StaticLinear(dtype=F32), *operands), *rest]

    def _input(self, x: Value, weight: Value, scheme: Scheme) -> Sequence[Value]:
        """The operands that stand for `x`."""
        if (key := (x.name, _form(scheme), scheme.input_key)) not in self._inputs:
            found = self._quantized(x, weight, scheme)
            if scheme.ordered:
                order = self._part(weight, ".quant.order", I32, x.shape[-1:], None)
                found = [self.g(ops.Gather(axis=-1), *found, order)]
            self._inputs[key] = found
        return self._inputs[key]

    def _quantized(self, x: Value, weight: Value, scheme: Scheme) -> Sequence[Value]:
        """Where the integer kernels cannot take the weight, the rounded input is a float again."""
        g, is_wide = self.g, isinstance(x.type, WideType)
        if scheme.activations == "static":
            scale = self._part(weight, ".quant.input_scale", F32, [1], None)
            offset = self._part(weight, ".quant.input_offset", I8, [1], None)
            q, add = g(ops.Quantize(), x, scale, offset), self._wide if is_wide else g
            g.labels[q.name] = f"{g.path}.input"
            return [add(ops.Dequantize(dtype=F32), q, scale, offset) if scheme.weight_only else q]
        if scheme.activations != "dynamic":
            return [x]
        q, scales = g.apply(ops.QuantizePerToken(levels=scheme.levels), x)
        g.labels |= {q.name: f"{g.path}.input", scales.name: f"{g.path}.token_scale"}
        if not scheme.weight_only:
            return q, scales
        column = self._wide(ops.Reshape(shape=(*scales.shape, 1)), scales)
        rounded = self._wide(ops.Mul(), self._wide(ops.Cast(to=F32), q), column)
        return [rounded if is_wide else g.unfolded(ops.Cast(to=F32), rounded)]

    def _cached(self, node: Node) -> list[Value]:
        """The int8 k and v, and their scales and zero points as `[2, Hk, D]`."""
        g, (_, k, v), (prefix, width) = self.g, node.inputs, self._schemes.caches[node.name]
        if k.shape != v.shape:
            raise UnsupportedError(f"{node.name} has an int8 cache, and its keys and values differ in size")
        if width not in (1, channels := dims.product(k.shape[1:])):
            raise GraphcError(f"the cache scales of {prefix} must hold 1 value or {channels}, and hold {width}")
        tables = []
        for word, dtype in zip(_CACHE, (F32, I8), strict=True):
            weight = Weight([f"{node.name}.kv.{word}"], False, None)
            table = self._new(f"{node.name}.kv_{word}", dtype, [2, width], weight)
            table = _as_wide(table) if dtype is F32 else table
            whole = g.expand(table, 2, channels)
            tables.append(g.reshape(whole, 2, *k.shape[1:]))
        parts = zip((k, v), *(g.apply(ops.Split(parts=2), table) for table in tables), strict=True)
        return [*(g(ops.Quantize(), x, *(g.squeeze(each, 0) for each in own)) for x, *own in parts), *tables]


def _as_wide(value: Value) -> Value:
    return replace(value, type=WideType(value.dtype, value.shape))
