"""From an importer's graph to the spec."""

from __future__ import annotations

from collections import Counter

from ...dtypes import F32, DType
from ...errors import GraphcError
from ..base import Imported, Original
from ..recognise import recognised
from ..translate.builder import GraphBuilder
from ..translate.casts import follow_casts
from .constants import spelled_out
from .precision import with_wide_tensors
from .writing import Writer


def conclude(builder: GraphBuilder, original: Original) -> Imported:
    if not builder.outputs:
        raise GraphcError(f"{builder.name} has no output")
    follow_casts(builder)
    builder = recognised(builder)
    default, learned = _usual_dtype(builder), set(builder.weights)
    writer = Writer(with_wide_tensors(spelled_out(builder, default), default, learned), default)
    return Imported(writer.spec(), writer.arrays, original, builder.notes)


def _usual_dtype(builder: GraphBuilder) -> DType:
    """That of most weights, else of the inputs or the outputs. `--dtype` replaces it."""
    for values in (builder.weights, builder.inputs, builder.outputs):
        if counts := Counter(value.dtype for value in values.values() if value.dtype.is_float):
            return counts.most_common(1)[0][0]
    return F32
