"""Turns the values in a row into text."""

import json
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from ...common.errors import UserError
from ..conversations import MEDIA, TEXT_PARTS, text_of_part
from .columns import CHOICES, OPTION
from .formats.rows import FileError, Row


def text_of(value: Any, name: str) -> str:
    if isinstance(value, Decimal) and abs(value.adjusted()) < 30:  # As it was written.
        return f"{value:f}"
    if not isinstance(value, str | int | float | Decimal):
        raise UserError(f"the {name!r} is not text")
    return str(value).lower() if isinstance(value, bool) else str(value)


def part_of(value: Any, name: str, main: str) -> str:
    """Returns what a column adds to a prompt. `main` is the prompt's first column."""
    if name.rpartition(".")[2] in CHOICES and (choices := _choices(value, name)):
        return "\n".join(choices.values())
    if isinstance(value, dict):
        raise UserError(f"the {name!r} is an object. Name its fields, as in COLUMN.FIELD")
    if isinstance(value, list):
        return "\n".join(part_of(each, name, name) for each in value)
    is_option = OPTION.fullmatch(name) and not OPTION.fullmatch(main) and value != ""
    return f"{name[-1].upper()}. {text_of(value, name)}" if is_option else text_of(value, name)


def _choices(value: Any, name: str) -> dict[str, str]:
    """Returns a question's options as lines, by their labels, which are letters by default."""
    pairs: Any = value.items() if isinstance(value, dict) else ()
    if isinstance(value, dict) and all(isinstance(value.get(x), list) for x in ("label", "text")):
        pairs = zip(value["label"], value["text"], strict=False)
    elif isinstance(value, list) and len(value) <= len(ascii_uppercase):
        each = zip(ascii_uppercase, value, strict=False)
        pairs = [(x.get("label", i), x.get("text")) if type(x) is dict else (i, x) for i, x in each]
    texts = {text_of(label, name): text_of(x, name) for label, x in pairs if x is not None}
    are_labelled = all(x.lstrip("(").startswith((f"{i})", f"{i}.")) for i, x in texts.items())
    return texts if are_labelled else {i: f"{i}. {x}" for i, x in texts.items()}


def first_number(head: list[Row], response: str | None) -> int | None:
    """Returns the number that answers give the first choice, or None if they spell choices out."""
    pairs = [(row.get(response), row.get(row.first_of(CHOICES))) for row in head]
    lists = [(answer, some) for answer, some in pairs if isinstance(some, list)]
    if lists and all(x in some and (not isinstance(x, int) or x > len(some)) for x, some in lists):
        return None
    has_0 = any(_whole(answer) == "0" for answer, _ in pairs)
    return int(not has_0 and any(_whole(answer) == str(len(some)) for answer, some in lists))


def label_of(answer: Any, fields: dict[str, Any], first: int | None) -> Any:
    """Replaces the number of a choice by its label."""
    labels = [label for name in CHOICES for label in _choices(fields.get(name), name)]
    if first is None or not labels or (whole := _whole(answer)) in labels or not whole.isdecimal():
        return answer
    if not 0 <= (index := int(whole[:9]) - first) < len(labels):
        raise FileError(f"the answer is no choice's number, from {first} on. Write it as a letter")
    return labels[index]


def answers_of(value: Any, name: str, is_named: bool) -> list[str]:
    """Lists the right answers in a value. An object, or a list of them, is one answer in JSON."""
    each = value if isinstance(value, list) else [value]
    is_plural, objects = name.endswith(("s", "answer")), [x for x in each if type(x) is dict]
    if objects and all(x.get("type") in (*TEXT_PARTS, *MEDIA, "image_url") for x in objects):
        return ["".join(text_of_part(x, f"the {name!r} ") for x in each)]
    if objects and all("text" in x and (is_plural or "answer_start" in x) for x in objects):
        # SQuAD has both `{"text": [...]}` and `[{"text": ...}]`.
        texts = (x["text"] if isinstance(x["text"], list) else [x["text"]] for x in objects)
        each = [text for some in texts for text in some]
    elif objects and isinstance(objects[0].get("aliases"), list) and is_plural:  # As in TriviaQA.
        each = [objects[0].get("value"), *objects[0]["aliases"]]
    elif objects:
        return [json.dumps(value, ensure_ascii=False, default=_plain)]
    elif isinstance(value, list) and not (is_named or is_plural):
        raise UserError(f"the {name!r} is a list. If all are right, add --response_column={name}")
    return [text_of(answer, name) for answer in each]


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, Decimal) else str(value)


def _whole(number: Any) -> str:
    return str(number).removesuffix(".0")  # As pandas writes a column that has gaps.
