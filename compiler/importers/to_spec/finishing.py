"""From an importer's graph to the spec."""

from __future__ import annotations

from collections import Counter

from ...dtypes import F32, DType
from ...errors import GraphcError
from ..base import Imported, Original
from ..recognise import recognised
from ..translate.builder import GraphBuilder
from .constants import spelled_out
from .writing import Writer


def conclude(builder: GraphBuilder, original: Original) -> Imported:
    if not builder.outputs:
        raise GraphcError(f"{builder.name} has no output")
    builder = recognised(builder)
    default = _usual_dtype(builder)
    writer = Writer(spelled_out(builder, default), default)
    return Imported(writer.spec(), writer.arrays, original, builder.notes)


def _usual_dtype(builder: GraphBuilder) -> DType:
    """That of most weights, else of the inputs or the outputs. `--dtype` replaces it."""
    for values in (builder.weights, builder.inputs, builder.outputs):
        if counts := Counter(value.dtype for value in values.values() if value.dtype.is_float):
            return counts.most_common(1)[0][0]
    return F32
