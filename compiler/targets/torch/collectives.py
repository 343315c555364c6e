"""The rules for the ops of a rank's graph. They call torch.distributed."""

from __future__ import annotations

from ...ops import Op
from ...parallel.ops import AllGather, AllReduce, OwnSlice, Places
from ..codegen.context import Rule
from ..codegen.python import call, listed
from .rules import DEVICE

RULES: dict[type[Op], Rule] = {
    AllReduce: lambda c, op, x: c.helper("all_reduce", x),
    AllGather: lambda c, op, x: c.helper("all_gather", x, op.axis, listed(op.parts)),
    OwnSlice: lambda c, op, x: call("ranks.own_slice", x, op.axis, listed(op.parts)),
    Places: lambda c, op: c.helper("places", op.parts, DEVICE),
}
