"""The gated delta rule: linear attention whose state is a decaying map from keys to values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ...dtypes import F32
from ...values import TensorType
from ..contract.attributes import Finite, Flag
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_layout, expect_shape, fixed
from ..contract.division import Division, by_heads
from ..contract.mistakes import Mistake
from ..contract.op import Op
from ..contract.roles import Between, Level, Role
from ..contract.tensors import Noise, Tensor, Torch
from .recurrent import PLACES, Recurrent

_EPS = 1e-6
_CHUNK = 64
"""The tokens that the usual kernels solve for at once."""
_FORGOTTEN = -100.0
"""The yardstick takes this for a log_decay of minus infinity."""
_PROMPT, _CONTEXT = ("int32[n]", "int32[b]"), ("int64[n]", "int32[b]", "int32[b, 4]", "int32[b]")


class GatedDeltaRule(Recurrent):
    """For each token and head: `S *= exp(log_decay)`, `S += outer(k, beta * (v - k @ S))`, `y = scale * q @ S`.

    `q` and `k` are `[T, Hk, Dk]`. `v` is `[T, Hv, Dv]`. `log_decay` and `beta` are `[T, Hv]`. Value head h reads key
    head `h // (Hv / Hk)`. The default `scale` is `1 / sqrt(Dk)`. `normalize` first divides each head of `q` and `k` by
    `sqrt(sum of squares + 1e-6)`. `state` `[blocks, Hv, Dk, Dv]` holds S, and is read and written like the state of
    `causal_conv`. `log_decay`, `beta` and `state` can be float32 when the other operands are not.
    """

    name, operands = "gated_delta_rule", ("q", "k", "v", "log_decay", "beta", *PLACES)
    scale: Finite | None = None
    normalize: Flag = False
    caches = overwritten = (5,)
    fittable_attribute, cost = "scale", 100
    cases = (
        Case(
            *("[n, 2, 8]", "[n, 2, 8]", "[n, 4, 8]", "float32[n, 4]", "[n, 4]", "state float32[9, 4, 8, 8]", *_PROMPT),
            writes=True,
            block_size=4,
            normalize=True,
        ),
        Case(
            *("[n, 2, 6]", "[n, 2, 6]", "[n, 2, 5]", "[n, 2]", "[n, 2]", "state [12, 2, 6, 5]", *_CONTEXT),
            writes=True,
            block_size=2,
            scale=0.3,
        ),
        Rejects(
            *("[n, 2, 8]", "[n, 2, 8]", "[n, 3, 8]", "[n, 3]", "[n, 3]", "state [9, 3, 8, 8]", *_PROMPT),
            writes=True,
            block_size=4,
            error="do not divide the 3 heads",
        ),
        Rejects(
            *("[n, 2, 8]", "[n, 2, 8]", "[n, 2, 4]", "[n, 2]", "[n, 2]", "state [9, 2, 4, 8]", *_PROMPT),
            writes=True,
            block_size=4,
            error="must be [9, 2, 8, 4]",
        ),
    )

    @property
    def factor(self) -> float:
        """The resolved scale."""
        assert self.scale is not None
        return self.scale

    def resolve(self, q: TensorType, *_: TensorType) -> Op:
        size = fixed(expect_layout("q", q, "T", "Hk", "Dk")[2], "q", "the head size")
        return self.replace(scale=size**-0.5 if self.scale is None else self.scale)

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        q, k, v, log_decay, beta, state, *places = types
        expect_float(q=q, k=k, v=v)
        for name, x in {"log_decay": log_decay, "beta": beta, "state": state}.items():
            expect(x.dtype in (q.dtype, F32), name, f"{name} is {x.dtype}, and must be float32 or of q's dtype")
        tokens, key_heads, key_size = q.shape
        _, heads, value_size = expect_layout("v", v, "T", "Hv", "Dv")
        divides = fixed(heads, "v", "the head count") % fixed(key_heads, "q", "the head count") == 0
        expect(divides, "v", f"the {key_heads} heads of q and k do not divide the {heads} heads of v")
        expect_shape("k", k, q.shape, "q")
        expect_shape("v", v, (tokens, heads, value_size), "q")
        expect_shape("log_decay", log_decay, (tokens, heads), "v")
        expect_shape("beta", beta, (tokens, heads), "v")
        blocks = expect_layout("state", state, "blocks", "Hv", "Dk", "Dv")[0]
        expect_shape("state", state, (blocks, heads, key_size, value_size), "k and v")
        self._check_places(tokens, *places)
        return v, state

    def _as_used(self, q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        """Normalised, scaled, and with a copy for each value head."""
        if self.normalize:
            q, k = (x / (x.square().sum(-1, keepdim=True) + _EPS).sqrt() for x in (q, k))
        return q.repeat_interleave(heads // q.shape[1], 1) * self.factor, k.repeat_interleave(heads // k.shape[1], 1)

    def _advance(self, torch: Torch, state: Tensor, *own: Tensor, wrong: str = "") -> tuple[Tensor, Tensor]:
        """One token after another. `wrong` names a mistake in the order of the steps."""
        q, k, v, log_decay, beta = own
        q, k = self._as_used(q, k, v.shape[1])
        rows = []
        for query, key, value, decay, rate in zip(q, k, v, log_decay.exp()[..., None, None], beta, strict=True):
            before, state = state, state if wrong == "decays last" else state * decay
            recalled = key[:, None] @ (before if wrong == "recalls first" else state) * (wrong != "only adds")
            state = torch.baddbmm(state, key[..., None], rate[:, None, None] * (value[:, None] - recalled))
            state = state * decay if wrong == "decays last" else state
            rows.append(query[:, None] @ (before if wrong == "reads first" else state))
        return torch.stack(rows)[:, :, 0], state

    def kernel_error(self, torch: Torch, noise: tuple[Noise, ...], y: Any, *operands: Any) -> tuple[Tensor, Tensor]:
        """Kernels round the factors of their products to the dtype of `q`, even if the state is wider."""
        errors, state = self._run(torch, operands, partial(self._errors, noise[0]))
        return errors, self._on_written_rows(torch, operands, y[1], state)

    def _errors(self, noise: Noise, torch: Torch, state: Tensor, *own: Tensor) -> tuple[Tensor, Tensor]:
        """The RMS errors of one sequence. The variance of the state is carried from chunk to chunk."""
        q, k, v, log_decay, beta = own
        given = (*self._as_used(q, k, v.shape[1]), v, log_decay.nan_to_num(0, 0, _FORGOTTEN), beta)
        chunks = (torch.split(x.nan_to_num(0, 0, 0).transpose(0, 1), _CHUNK, 1) for x in given)
        parts, state, variance = [], state.nan_to_num(0, 0, 0), torch.zeros_like(state)
        for chunk in zip(*chunks, strict=True):
            part, state, variance = _chunk_variance(torch, noise, state, variance, *chunk)
            parts.append(part)
        return torch.cat(parts, 1).transpose(0, 1).sqrt(), variance.sqrt()

    def leaking(self, torch: Torch, *operands: Any) -> tuple[Tensor, Any] | None:
        """A kernel that works in chunks multiplies the later tokens of a chunk by zero."""
        if all(x.sum().isfinite() for x in (*operands[1:3], operands[3].exp(), operands[4])):
            return None

        def advance(torch: Torch, start: Tensor, *own: Tensor) -> tuple[Tensor, Tensor]:
            y, end = self._advance(torch, start, *own)
            chunks = [chunk.where(chunk[-1].isfinite(), math.nan) for chunk in torch.split(y, _CHUNK)]
            return torch.cat(chunks), end

        return self._run(torch, operands, advance)

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        def tiled(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Any, ...]:
            return *(x.repeat(1, v.shape[1] // x.shape[1], 1) for x in (q, k)), v, *rest

        def without(at: int, value: float, says: str) -> Mistake:
            return self.with_operands("gate", says, lambda *x: (*x[:at], x[at] * 0 + value, *x[at + 1 :]))

        def narrow(dtype: str, torch: Torch, start: Tensor, *own: Tensor) -> tuple[Tensor, Tensor]:
            rows = []
            for token in zip(*(torch.split(x, 1) for x in own), strict=True):
                y, start = self._advance(torch, start, *token)
                rows.append(y)
                start = start.to(getattr(torch, dtype)).to(y.dtype)
            return torch.cat(rows), start

        yield from super().mistakes(*types)
        if self.factor != 1:
            yield self.with_attributes("scale", f"scale 1 instead of {self.factor:.3g}", scale=1.0)
        says = "q and k not normalised" if self.normalize else "q and k normalised"
        yield self.with_attributes("normalize", says, normalize=not self.normalize)
        yield without(3, 0, "no decay")
        yield without(4, 1, "beta taken as 1")
        for wrong, says in {
            "decays last": "the decay applied after the new token is added",
            "recalls first": "the old value recalled before the decay",
            "only adds": "plain linear attention: the old value of a key is not taken out",
            "reads first": "the result read from the state before the token",
        }.items():
            yield self._advancing("order", says, partial(self._advance, wrong=wrong))
        if types[0].shape[1] not in (1, types[2].shape[1]):
            yield self.with_operands("heads", "head h reading key head h % Hk", tiled)
        if types[5].shape[2] == types[5].shape[3] != 1:
            yield self._stored_as("the state kept as [Dv, Dk]", lambda state: state.mT)
        for dtype in () if types[0].dtype.is_half else ("float16", "bfloat16"):
            yield self._advancing("precision", f"the state rounded to {dtype} at each token", partial(narrow, dtype))

    def roles(self, *types: TensorType) -> Mapping[int, Role]:
        unit = Level(fixed(types[0].shape[2], "q", "the head size") ** -0.5)  # with longer keys, the state diverges
        gates = {3: Between(-0.7, 0.0), 4: Between(0.1, 0.9)}
        return {**super().roles(*types), **gates, **({} if self.normalize else {1: unit})}

    def magnitude(self, q: float, k: float, v: float, *_: float) -> tuple[float, float]:
        return v * abs(self.factor) * (self.factor if self.normalize else q) / 2, v

    def divisions(self, *types: TensorType) -> Iterator[Division]:
        yield by_heads((*[1] * 6, *[None] * (len(types) - 6)), (1, 1), dict.fromkeys((0, 1), types[0].shape[1]))


def _chunk_variance(
    torch: Torch, noise: Noise, state: Tensor, variance: Tensor, *chunk: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The variance of a chunk's result, the state after the chunk, and the variance of that. The heads come first.

    Within a chunk, the changes `beta * (v - k @ S)` solve a triangular system. Every term of every product may be
    rounded. An error in the system is partly undone by later tokens, and an error in its solution is not.
    """
    q, k, v, log_decay, beta = chunk
    beta, eye = beta[..., None], torch.eye(q.shape[1], dtype=q.dtype)
    total, squares = log_decay.cumsum(1)[..., None], log_decay.square().cumsum(1)[..., None]
    from_start, between = total.exp(), (total - total.mT).tril().exp().tril()
    overlaps, scores = (beta * (k @ k.mT) * between).tril(-1), (q @ k.mT) * between
    inverse = torch.linalg.solve_triangular(overlaps, eye, upper=False, unitriangular=True)
    recalled, kept = from_start * (k @ state), (k * between[:, -1, :, None]).mT
    changes = inverse @ (beta * (v - recalled))

    # The relative variance of a term. Kernels take the decay between two tokens from two running totals.
    rounding = 2 * max(noise.store, noise.operand, noise.factor) ** 2 + noise.of_sum(sum(q.shape[1:])) ** 2
    of_totals = (noise.step * total) ** 2 * 2
    of_start = rounding + of_totals + noise.operand**2 * squares
    of_pair = rounding + (of_totals + noise.operand**2 * (squares - squares.mT).abs()) * (1 - eye)

    q2, k2, state2, changes2, between2 = (x.square() for x in (q, k, state, changes, between))
    given = beta.square() * (rounding * v.square() + of_start * (recalled.square() + from_start.square() * k2 @ state2))
    crossed = overlaps.square() + (beta.square() * (k2 @ k2.mT) * between2).tril(-1)
    in_system, in_solution = given + (of_pair * crossed) @ changes2, inverse.square() @ given + rounding * changes2
    taken_out = inverse @ (beta * from_start * k)

    def carried(weights: Tensor, direct: Tensor) -> Tensor:
        """The variance of `weights @ changes + direct @ state` that comes from those two."""
        own = (weights @ inverse).square() @ in_system + weights.square() @ in_solution
        return own + (direct - weights @ taken_out).square() @ variance

    of_result = carried(scores, from_start * q) + (of_pair * (scores.square() + q2 @ k2.mT * between2)) @ changes2
    of_result += of_start * from_start.square() * (q2 @ state2 + (q @ state).square())
    last = from_start[:, -1:]
    of_state = carried(kept, last * torch.eye(k.shape[2], dtype=k.dtype))
    of_state += (kept.square() * of_pair[:, -1:]) @ changes2 + of_start[:, -1:] * last.square() * state2
    return of_result, last * state + kept @ changes, of_state
