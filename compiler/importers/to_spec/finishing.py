"""From an importer's draft to the spec."""

from __future__ import annotations

from collections import Counter

from ...dtypes import F32, DType
from ...errors import GraphcError
from ..base import Imported, Original
from ..recognise import RULES
from ..recognise.rewriting import rewritten
from ..translate.draft import Draft
from .constants import spelled_out
from .writing import Writer


def conclude(draft: Draft, original: Original) -> Imported:
    if not draft.outputs:
        raise GraphcError(f"{draft.name} has no output")
    draft = rewritten(draft, RULES)
    default = _usual_dtype(draft)
    writer = Writer(spelled_out(draft, default), default)
    return Imported(writer.spec(), writer.arrays, original, draft.notes)


def _usual_dtype(draft: Draft) -> DType:
    """That of most weights, else of the inputs or the outputs. `--dtype` replaces it."""
    for values in (draft.weights, draft.inputs, draft.outputs):
        if counts := Counter(value.dtype for value in values.values() if value.dtype.is_float):
            return counts.most_common(1)[0][0]
    return F32
