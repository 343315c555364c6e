"""A prompt for a checkpoint: its tokens, the text of later ones, and specs whose caches fit them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from ._load import origin_of, sibling
from ._pretrained import Pretrained
from .compiler.errors import GraphcError
from .compiler.ir import Graph
from .compiler.signature import describe
from .runtimes.files.hub import VOCABULARIES

_INCOMPLETE = "\ufffd"
"""A tokenizer gives this for the first bytes of a character."""


class Prompt:
    def __init__(
        self, graph: Graph, prompt: str | Sequence[int], *, raw: bool, tokenizer_of: Pretrained | None = None
    ) -> None:
        """`graph` stands for a checkpoint, whose tokenizer is the default. Token ids need no tokenizer."""
        origin = origin_of(graph)
        if origin is None:
            raise GraphcError(f"a prompt needs a checkpoint folder or hf:OWNER/MODEL, but {graph.name} is a spec")
        if origin.step is not None:
            raise GraphcError("a prompt runs through all the specs of a checkpoint, so leave out --step")
        self.pretrained, self._graph, self._params = origin.pretrained, graph, origin.params
        self._tokenizer = _tokenizer(tokenizer_of or self.pretrained) if isinstance(prompt, str) else None
        self.is_chat = bool(self._tokenizer is not None and self._tokenizer.chat_template) and not raw
        self.tokens = self._encoded(prompt) if isinstance(prompt, str) else _whole_numbers(prompt)
        if not self.tokens:
            raise GraphcError("the prompt is empty, and a model needs at least one token to continue from")
        checks = [check for check in describe(graph)["checks"] if check["role"] == "indices"]
        rows = {check["tensor"]: check["high"] + 1 for check in checks if isinstance(check["high"], int)}
        for token in self.tokens:
            if not 0 <= token < rows.get("input_ids", 2**63):
                known = f"from 0 to {rows['input_ids'] - 1}" if "input_ids" in rows else "from 0"
                raise GraphcError(f"the prompt holds the token {token}, but the model's token ids go {known}")
        self._limit = self.pretrained.positions()
        if "position_ids" in rows and (self._limit is None or self._limit[1] != rows["position_ids"]):
            self._limit = "its table of positions", rows["position_ids"]

    def room(self) -> int | None:
        """How many more tokens the model can read, if it has a limit."""
        return self._limit and self._limit[1] - len(self.tokens)

    def require_room(self, more: int, asked: str) -> None:
        """`asked` names what takes the `more` positions."""
        if self._limit and len(self.tokens) + more > self._limit[1]:
            (source, limit), count = self._limit, len(self.tokens)
            needs = f"has {count} tokens" if count > limit else f"of {count} tokens and {asked} take {count + more}"
            raise GraphcError(f"{self.pretrained.title} has {limit} positions ({source}), but the prompt {needs}")

    def specs(
        self, steps: Sequence[str], more: int, sequences: int, defaults: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, Graph], int, int]:
        """Specs whose caches hold that many sequences, each `more` tokens longer than the prompt.

        Also gives the blocks of one sequence, and their size. The user's own params come before `defaults`.
        """
        size = self._count("block_size", self.pretrained.specs["prefill"]["params"]["block_size"])
        each = -(-(len(self.tokens) + more) // size)
        if (blocks := self._count("blocks", sequences * each)) < sequences * each:
            raise GraphcError(f"the param blocks is {blocks}, and this prompt needs {sequences * each}; leave it out")
        params = {**(defaults or {}), **self._params, "blocks": blocks}
        return {step: sibling(self._graph, step, params) for step in steps}, each, size

    def text_of(self, new: Sequence[int], *, complete: bool) -> str:
        """The text of the tokens after the prompt. Unless it is `complete`, half a character is left out.

        It only grows as tokens are added. Without a tokenizer it is empty.
        """
        if self._tokenizer is None:
            return ""
        before = [] if self.is_chat else self.tokens  # a token's leading space shows only after another
        start, whole = (
            str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
            for tokens in (before, [*before, *new])
        )
        return whole[len(start) :] if complete else whole[len(start) :].rstrip(_INCOMPLETE)

    def _encoded(self, text: str) -> list[int]:
        assert self._tokenizer is not None
        try:
            text.encode()
        except UnicodeError:
            raise GraphcError("the prompt is not valid text in this terminal's encoding") from None
        if self.is_chat:
            try:
                chat = [{"role": "user", "content": text}]
                text = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            except Exception as error:  # a template may raise anything
                cause = f"the chat template of {self.pretrained.source} failed: {error}"
                raise GraphcError(f"{cause}; use --raw to skip the template") from None
        return list(self._tokenizer(text, add_special_tokens=not self.is_chat, verbose=False)["input_ids"])

    def _count(self, param: str, default: int) -> int:
        text = str(self._params.get(param, default)).strip()
        if not text.isdecimal() or int(text) < 1:
            raise GraphcError(f"with a prompt, the param {param} must be an integer of 1 or more, but is '{text}'")
        return int(text)


def _whole_numbers(prompt: Any) -> list[int]:
    try:
        return [operator.index(token) for token in prompt]
    except TypeError:
        raise GraphcError("a prompt is text, or a list of token ids") from None


def has_tokenizer(pretrained: Pretrained) -> bool:
    folder = pretrained.folder(with_tokenizer=True)
    return any(path for pattern in VOCABULARIES for path in folder.glob(pattern))


def _tokenizer(pretrained: Pretrained) -> Any:
    """The library would make an empty tokenizer for a folder that has none."""
    folder, way_out = pretrained.folder(with_tokenizer=True), "give the prompt as token ids with --prompt-ids"
    if not has_tokenizer(pretrained):
        raise GraphcError(f"{pretrained.source} has no tokenizer, such as a tokenizer.json; {way_out}")
    try:
        import transformers
    except ImportError:
        raise GraphcError(f"a tokenizer needs its library: pip install transformers; or {way_out}") from None
    library: Any = transformers
    try:
        return library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the library raises the errors of several parsers
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise GraphcError(f"cannot read the tokenizer of {pretrained.source}: {reason}; {way_out}") from None
