"""Qwen 2's tokenizer as `vocab.json` and `merges.txt`, for a checkpoint that has no other."""

import json
from typing import Any

from etils import epath

from .tokenizer_json import JsonTokenizer, read_beside

# These files do not say how a text is split into words. The tokenizer's class does.
_CLASSES = ("Qwen2Tokenizer", "Qwen2TokenizerFast", "DreamTokenizer")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def is_in(folder: epath.Path) -> bool:
    path = folder / "vocab.json"
    named = read_beside(path, "tokenizer_config.json").get("tokenizer_class")
    return named in _CLASSES and path.exists()


class VocabAndMerges(JsonTokenizer):
    """It takes the path of `vocab.json`, and saves itself as a `tokenizer.json`."""

    def _read(self) -> Any:
        import tokenizers
        from tokenizers import pre_tokenizers

        lines = self._path.with_name("merges.txt").read_text().splitlines()
        merges: Any = [tuple(x.split(" ")) for x in lines if x and not x.startswith("#version")]
        vocab = json.loads(self._path.read_bytes())
        added = read_beside(self._path, "tokenizer_config.json").get("added_tokens_decoder", {})
        vocab |= {token["content"]: int(number) for number, token in added.items()}
        inner: Any = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
        inner.normalizer = tokenizers.normalizers.NFC()
        inner.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_tokens([tokenizers.AddedToken(**token) for token in added.values()])
        return inner

    def _write(self, path: epath.Path) -> None:
        path.write_text(self._inner.to_str())
