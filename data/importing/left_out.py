"""Refuses to leave out a column that may hold a part of the question.

Such a column has sentences or a list that the example lacks, is named like an option of a
multiple-choice question, or tells apart rows that have the same prompt and different answers.
"""

import re
from typing import Any

from .columns import OPTION, PROMPTS, RESPONSES, Columns
from .formats.rows import FileError, Row

_IDS = "q?id|idx|index|uu?id|no|split|unnamed.*|canary|^"
_NO_QUESTION = re.compile(f"(^|_)({_IDS}|explanation|rationale|reasoning|solution|rejected)$")
_LABELS = "source|url|licen[cs]e|authors?|meta(data)?|tags|keywords|category|subject|type|notes?"
_LABEL = re.compile(f"(^|_)({_LABELS}|comments?|equation)$")  # Their words prove nothing.
_WORD = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{3}|\w(?:\S{0,99}\w)?")
_NEW_WORDS, _REMEMBERED = 4, 100_000
_BY_CHANCE = 0.05  # In a large set, this share of the rows may differ in a column that is a label.


class LeftOut:
    """Watches the rows of one file, whose prompt's columns the user has not named."""

    def __init__(self, columns: Columns) -> None:
        self._columns, self._rows, self._told_apart = columns, 0, 0
        self._read = {name.partition(".")[0] for name in columns.roles}.union(*RESPONSES)
        # By a prompt's hash: the hashes of its first row's answer and left-out columns.
        self._first: dict[int, tuple[int, dict[str, int]]] = {}

    def check(self, row: Row, prompt: list[str], answer: str) -> None:
        answer, hashes = answer.strip(), dict[str, int]()
        for key, value in zip(row.keys, row.values, strict=False):
            if key.partition(".")[0] in self._read or value is None or _NO_QUESTION.search(key):
                continue
            text = _text(value)
            if prompt[-1].partition("\n\n")[0] in text and answer in text[-len(answer) - 30 :]:
                continue  # It is the whole example again.
            new = set(_WORD.findall(text.lower())) if not _LABEL.search(key) else set()
            enough = 1 if key in PROMPTS[1] or (type(value) is list and value[1:]) else _NEW_WORDS
            if len(new) >= enough:
                new -= set(_WORD.findall("\n".join([*prompt, answer]).lower()))
            if len(new) >= enough or OPTION.fullmatch(key):
                names = [name for name in row.keys if name == key or OPTION.fullmatch(name)]
                raise self._refusal(row, names, "may hold a part of the question")
            hashes[key] = hash(text)
        own, self._rows = (hash(answer or row.number), hashes), self._rows + 1
        first_answer, first_hashes = self._first.get(known := hash(tuple(prompt)), own)
        if hashes and len(self._first) < _REMEMBERED:
            self._first.setdefault(known, own)
        differing = [key for key in hashes if first_hashes.get(key) != hashes[key]]
        if differing and first_answer != own[0]:
            self._told_apart += 1
        if self._told_apart > _BY_CHANCE * self._rows:
            raise self._refusal(row, differing, "tells apart rows that have the same prompt")

    def _refusal(self, row: Row, names: list[str], reason: str) -> FileError:
        prompt = [name for name in self._columns.prompt if name in row.keys]
        add = f"To add it to the prompt, pass --prompt_column={','.join(prompt + names[:30])!r}. "
        leave = f"To leave it out, pass --prompt_column={','.join(prompt)!r}"
        advice = leave if self._columns.conversation else add + leave
        return FileError(f"the column {names[0][:60]!r} {reason}. {advice}")


def _text(value: Any) -> str:
    inner = value.values() if isinstance(value, dict) else value
    return "\n".join(map(_text, inner)) if isinstance(value, dict | list) else str(value)
