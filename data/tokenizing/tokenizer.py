"""The one interface of all tokenizers."""

import abc
import copy
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

from etils import epath

from ...common.errors import UserError
from ...common.special_tokens import BUILT_IN_MASK, SpecialTokens

_STOPS = ("<turn|>", "<end_of_turn>", "<|tool_response>")
GEMMA_CONTROL = re.compile(
    r"<(pad|eos|bos|unk|mask|/?s|unused\d+|(start|end)_of_\w+|\w+_soft_token|\|[^<>]+|[^<>]+\|)>"
)


class Tokenizer(abc.ABC):
    """A subclass sets the ids that differ from the built-in tokenizers'. See `SpecialTokens`."""

    pad: int = 0
    eos: int = 1
    bos: int | None = 2
    mask: int | None = BUILT_IN_MASK
    other_stops: tuple[int, ...] = ()  # Beyond `eos` and Gemma's ends of a turn.
    chat_template: str | None = None  # In Jinja.

    @property
    @abc.abstractmethod
    def pieces(self) -> Sequence[str]:
        """Every token's spelling."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """Adds no BOS or EOS, and turns a control token's spelling into that token."""

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def save(self, folder: epath.Path) -> str:
        """Copies what it needs into `folder`; returns a built-in's name or the file's."""

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        return {p: i for i, p in enumerate(self.pieces) if GEMMA_CONTROL.fullmatch(p)}

    @functools.cached_property
    def splits_at_spaces(self) -> bool:
        """Whether a space between two ASCII letters or digits always starts a new token."""
        return not re.search("[0-9A-Za-z][ ▁Ġ]", "\0".join(self.pieces))

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        named = (self.controls[name] for name in _STOPS if name in self.controls)
        return tuple(dict.fromkeys((self.eos, *named, *self.other_stops)))

    @property
    def special_ids(self) -> SpecialTokens:
        return SpecialTokens(
            bos=self.bos, eos=self.eos, pad=self.pad, mask=self.mask, stop_tokens=self.stop_tokens
        )

    @property
    def named_tokens(self) -> dict[str, str]:
        """Spellings, under the names that the Hub's settings and chat templates give them."""
        ids = {"bos": self.bos, "eos": self.eos, "pad": self.pad, "mask": self.mask}
        return {f"{role}_token": self.pieces[i] for role, i in ids.items() if i is not None}

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.bos, self.eos, *self.pieces]).encode()).hexdigest()

    def with_special(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other special tokens, by id or spelling. `stop_tokens` adds to its own."""
        roles = [field.name for field in dataclasses.fields(SpecialTokens)]
        changed = copy.copy(self)
        for role, token in changes.items():
            if role not in roles:
                raise UserError(
                    f"There is no special token {role!r}; there are {', '.join(roles)}."
                )
            if role == "stop_tokens":
                listed = token if isinstance(token, list | tuple) else [token]
                changed.other_stops = (*self.other_stops, *(self._id(role, t) for t in listed))
            else:
                absent = token is None and role in ("bos", "mask")
                setattr(changed, role, None if absent else self._id(role, token))
        return changed

    def _id(self, role: str, token: Any) -> int:
        if isinstance(token, str) and token in self.pieces:
            return self.pieces.index(token)
        if isinstance(token, int) and 0 <= token < len(self.pieces):
            return token
        raise UserError(
            f"special_tokens gives {token!r} as {role}; the tokenizer has no such token."
        )
