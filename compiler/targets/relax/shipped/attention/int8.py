"""Attention over caches of int8. The kernels are those for floats, and restore each row as they read it."""

from __future__ import annotations

from ..building.module import Tensor
from ..formulas.dtypes import compute_type
from ..ops.elementwise import cast
from .decoding import attend_one_query
from .extending import attend_several_queries
from .paging import Paged, Steps
from .scoring import Scoring
from .sequences import sequence_ends


def int8_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    lengths: Tensor,
    scales: Tensor,
    zeros: Tensor,
    new_tokens: Tensor | None = None,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """As `paged_attention`, or with `new_tokens` as `extend_attention`."""
    op, scoring = "int8_attention", Scoring(scale, window, softcap)
    steps = Steps(*(q.module.store(cast(each, compute_type(q.dtype))) for each in (scales, zeros)))
    ends = new_tokens and sequence_ends(op, new_tokens, q.shape[0])
    problem = Paged(op, q, keys, values, values.shape[3], tables, lengths, scoring, ends, steps)
    return attend_several_queries(problem) if ends else attend_one_query(problem)
