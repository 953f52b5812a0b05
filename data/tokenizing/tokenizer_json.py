"""The Hub's `tokenizer.json`, and the files beside it that name its special tokens."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from etils import epath

from ...common.errors import UserError
from ...common.storage import files
from .tokenizer import GEMMA_CONTROL, Tokenizer

FILES = ["tokenizer*", "generation_config.json", "chat_template.*", "vocab.json", "merges.txt"]
# The special tokens to look for when `tokenizer_config.json` does not name them.
_USUAL = {
    "bos": ("<bos>", "<s>"),
    "eos": ("<eos>", "</s>", "<|endoftext|>", "<|end_of_text|>", "[EOS]", "[SEP]"),
    "pad": ("<pad>", "[PAD]"),
    "mask": ("<mask>", "[MASK]"),
}


class JsonTokenizer(Tokenizer):
    """A `tokenizer.json`, with any truncation or padding that it asks for turned off."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        try:
            self._inner = self._read()
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{path} is not a valid tokenizer: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self._settings = read_beside(path, "tokenizer_config.json")
        self.chat_template = find_chat_template(path)

        listed: Any = read_beside(path, "generation_config.json").get("eos_token_id")
        stops = listed if isinstance(listed, list) else [listed]
        self.other_stops = tuple(token for token in stops if token in self.controls.values())
        # If no file names EOS, use a stop token, or else Gemma's EOS id if it is a control token.
        unnamed = [*self.other_stops, *{Tokenizer.eos} & set(self.controls.values())]
        if (eos := self._named("eos")) is None and not unnamed:
            raise UserError(f"{path} has no <eos>, and no tokenizer_config.json names one.")
        self.eos = unnamed[0] if eos is None else eos
        self.pad = self.eos if (pad := self._named("pad")) is None else pad
        self.bos, self.mask = self._bos_in_use(), self._named("mask")

    @functools.cached_property
    def pieces(self) -> Sequence[str]:
        by_id = {token: piece for piece, token in self._inner.get_vocab().items()}
        return [by_id.get(token, "") for token in range(max(by_id) + 1)]

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        return {
            added.content: token
            for token, added in self._inner.get_added_tokens_decoder().items()
            if added.special or GEMMA_CONTROL.fullmatch(added.content)
        }

    @property
    def start(self) -> int:
        """A BOS that is named serves for this, even if prompts do not begin with it."""
        named = self._named("bos") if self.bos is None else self.bos
        return self.eos if named is None else named

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens' strings, including model-specific ones such as `boi_token`."""
        own = self._settings | self._settings.get("model_specific_special_tokens", {})
        spelled = {k: v.get("content") if isinstance(v, dict) else v for k, v in own.items()}
        others = {k: v for k, v in spelled.items() if k.endswith("_token") and isinstance(v, str)}
        others.pop("bos_token", None)  # The base class adds it back if prompts use it.
        return others | super().named_tokens

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        import llguidance

        try:
            table = llguidance.LLTokenizer(self._inner.to_str(), eos_token=self.eos, slices=[])
        except ValueError as error:
            raise UserError(f"This tokenizer cannot follow a schema: {error}") from None
        return [table.decode_bytes([token]) for token in range(len(self.pieces))]

    def encode(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        text = self._inner.decode(list(tokens))
        if "\N{REPLACEMENT CHARACTER}" not in text or self._inner.token_to_id("<0x80>") is None:
            return text
        # With byte fallback, the library gives up on a whole run of bytes if one of them is bad.
        controls, known = set(self.controls.values()), range(len(self.pieces))
        data = b"".join(self.spellings[x] for x in tokens if x in known and x not in controls)
        return data.decode(errors="replace").removeprefix("" if text.startswith(" ") else " ")

    def save(self, folder: epath.Path) -> str:
        self._write(folder / "tokenizer.json")
        # An export may already have written settings here, which are kept.
        settings = read_beside(folder / "tokenizer.json", "tokenizer_config.json")
        settings |= self.named_tokens
        if self.start != self.eos and "bos_token" not in (self.chat_template or ""):
            settings["bos_token"] = self.pieces[self.start]
        settings["add_bos_token"] = self.bos is not None
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        if self.chat_template:
            (folder / "chat_template.jinja").write_text(self.chat_template)
        return "tokenizer.json"

    def _read(self) -> Any:
        import tokenizers

        return tokenizers.Tokenizer.from_str(self._path.read_text())

    def _write(self, path: epath.Path) -> None:
        files.copy(self._path, path)

    def _named(self, role: str) -> int | None:
        name = self._settings.get(f"{role}_token")
        name = name["content"] if isinstance(name, dict) else name
        found = map(self._inner.token_to_id, [name] if name else _USUAL[role])
        return next((token for token in found if token is not None), None)

    def _bos_in_use(self) -> int | None:
        """Returns the BOS that prompts need, if any. SmolLM2 names one but trained without it."""
        asked = "bos_token" in (self.chat_template or "") or self._settings.get("add_bos_token")
        named = self._named("bos")
        if asked is False:
            return None
        if asked and named is not None:
            return named
        encoded = self._inner.encode("a 1")  # This includes tokens that the post-processor adds.
        if encoded.special_tokens_mask[:1] == [1]:
            return encoded.ids[0]
        # Gemma always needs its BOS, but leaves adding it to the caller.
        return named if named == self._inner.token_to_id("<bos>") else None


def find_chat_template(path: epath.Path) -> str | None:
    """Returns the chat template in the files beside a `tokenizer.json`, if they have one."""
    if (own := path.with_name("chat_template.jinja")).exists():
        return own.read_text()
    settings = read_beside(path, "chat_template.json") | read_beside(path, "tokenizer_config.json")
    if isinstance(found := settings.get("chat_template"), list):  # Several named templates.
        return next((each["template"] for each in found if each["name"] == "default"), None)
    return found


def read_beside(path: epath.Path, name: str) -> dict[str, Any]:
    if not (beside := path.with_name(name)).exists():
        return {}
    try:
        return dict(json.loads(beside.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{beside} is not a JSON object ({error}).") from None
