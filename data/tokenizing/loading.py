"""Finds the tokenizer that a config names."""

from collections.abc import Mapping
from typing import Any

from ...common.errors import UserError
from ...common.storage.files import matching, reach
from ...common.storage.hub import download, is_hub_id
from . import sentence_piece, tokenizer_json, vocab_and_merges
from .built_in import BUILT_IN
from .tokenizer import Tokenizer


def load_tokenizer(source: Any, special_tokens: Mapping[str, Any] | None = None) -> Tokenizer:
    """Loads a built-in tokenizer, a file, a checkpoint's folder or Hub id, or a `gm.text` object.

    Args:
      special_tokens: replace the tokenizer's own; see `Tokenizer.with_special`.
    """
    tokenizer = _load(source)
    return tokenizer.with_special(special_tokens) if special_tokens else tokenizer


def _load(source: Any) -> Tokenizer:
    if isinstance(source, Tokenizer):
        return source
    if hasattr(source, "special_tokens"):
        return sentence_piece.GemmaTokenizer(source)
    if source in BUILT_IN:
        return BUILT_IN[source]()  # type: ignore[abstract]
    path = reach(download(source, tokenizer_json.FILES) if is_hub_id(str(source)) else source)
    if path.is_dir():
        found = [*matching(path, "tokenizer.json"), *sorted(matching(path, "*.model"))]
        if not found and vocab_and_merges.is_in(path):
            return vocab_and_merges.VocabAndMerges(path / "vocab.json")
        path = found[0] if found else path / "tokenizer.json"
    if not path.exists():
        raise UserError(
            f"There is no tokenizer at {source}. Set --cfg.aux.tokenizer to a tokenizer.json, a "
            "SentencePiece file, `cells` or `bytes`."
        )
    if path.suffix == ".json":
        return tokenizer_json.JsonTokenizer(path)
    return sentence_piece.SentencePiece(path)
