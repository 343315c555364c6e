"""What differs between the prefill, extend and decode specs: their inputs, and how a sequence's past is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ....ir import Node
from .across import Attend, AttendAndKeepLatent, AttendInt8, AttendLatent, Convolve, DeltaRule

PARAMS = {"blocks": 128, "block_size": 16, "last_logits": False}
_ROWS = ["blocks", "block_size"]


@dataclass(frozen=True)
class Step:
    name: str
    tokens: str
    """The dim that counts the tokens."""
    dims: dict[str, int]
    reads_cache: bool

    @property
    def inputs(self) -> dict[str, Any]:
        """Those that the layers read."""
        shapes = {"slots": [self.tokens]} | ({"seq_len": ["batch"]} if self.tokens != "batch" else {})
        shapes |= {"block_tables": ["batch", "max_blocks"], "context_lens": ["batch"]} if self.reads_cache else {}
        return {name: {"shape": shape, "dtype": "int32"} for name, shape in shapes.items()}

    def nodes(
        self, node: Node, operands: list[Any], out: str, declare: Callable[[str, dict[str, Any]], str], sharded: bool
    ) -> list[dict[str, Any]]:
        """The nodes for an op across tokens. `declare` adds a state tensor, and gives its name."""
        op, shapes = node.op, [list(value.shape[1:]) for value in node.inputs]
        past = ["block_tables", "context_lens"] if self.reads_cache else []
        lengths = [name for name in self.inputs if name == "seq_len"]
        settings = {key: value for key, value in op if value is not None}
        if isinstance(op, Convolve | DeltaRule):
            if isinstance(op, Convolve):
                state = declare("conv_state", {"shape": ["blocks", shapes[1][0] - 1, *shapes[0]]})
            else:
                shape = ["blocks", shapes[2][0], shapes[1][1], shapes[2][1]]
                state = declare("delta_state", {"shape": shape, "dtype": "wide"})
            ones = [] if lengths else _ones(f"{out}.lengths")
            reads = [*operands, state, "slots", *(lengths or [f"{out}.lengths"]), *past]
            return [*ones, {"op": op.name, "in": reads, "out": [out, state], **settings, "block_size": "block_size"}]
        if isinstance(op, AttendLatent | AttendAndKeepLatent):
            cache = declare("latent_cache", {"shape": [*_ROWS, *shapes[-1]]})
            write = {"op": "latent_write", "in": [operands.pop(), cache, "slots"], "out": cache}
            caches, kind = [cache], "latent_attention"
        else:
            assert isinstance(op, Attend)
            is_int8 = isinstance(op, AttendInt8)
            mark = ({"dtype": "int8"} if is_int8 else {}) | ({"shard": 2} if sharded else {})
            caches = [declare(f"{x}_cache", {"shape": [*_ROWS, *shapes[at]], **mark}) for at, x in enumerate("kv", 1)]
            write = {
                "op": "cache_write",
                "in": [*(operands[3:5] if is_int8 else operands[1:3]), *caches, "slots"],
                "out": caches,
            }
            kind = "extend_attention" if lengths else "paged_attention"
            if is_int8:
                kind, past, operands = "int8_attention", [*past, *operands[5:]], operands[:3]
        if not self.reads_cache:
            reads = [*operands[:3], *lengths, *operands[3:]]
            return [write, {"op": "attention", "in": reads, "out": out, "causal": True, **settings}]
        return [
            write,
            {"op": kind, "in": [operands[0], *caches, *past, *lengths, *operands[3:]], "out": out, **settings},
        ]

    def last_rows(self, name: str, out: str) -> list[dict[str, Any]]:
        """`out` has the rows of that tensor that logits are wanted for. `last_places` comes first."""
        return [
            {"op": "gather", "in": [name, "last_tokens"], "out": out, "when": "last_logits"},
            {"op": "identity", "in": name, "out": out, "when": "not last_logits"},
        ]

    def last_places(self) -> list[dict[str, Any]]:
        return [
            {"op": "cumsum", "in": "seq_len", "out": "sequence_ends", "axis": 0, "when": "last_logits"},
            {"op": "sub", "in": ["sequence_ends", 1], "out": "last_tokens", "when": "last_logits"},
        ]


def _ones(out: str) -> list[dict[str, Any]]:
    """A decode step has one new token in each sequence."""
    return [{"op": "minimum", "in": ["context_lens", 1], "out": out}]


PREFILL = Step("prefill", "tokens", {"tokens": 48, "batch": 3}, reads_cache=False)
EXTEND = Step("extend", "tokens", {"tokens": 12, "batch": 3, "max_blocks": 4}, reads_cache=True)
DECODE = Step("decode", "batch", {"batch": 3, "max_blocks": 4}, reads_cache=True)
RESERVED = {*PARAMS, *EXTEND.dims, *EXTEND.inputs, "depth", "i", "sequence_ends", "last_tokens", "layers"}
