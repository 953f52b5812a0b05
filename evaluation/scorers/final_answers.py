"""Compares the final answers of two worked solutions, with `math-verify`."""

import functools
import re
import threading
from typing import Any

from ...data.thoughts import split_thought

_HASHES = re.compile(r"(?<!#)#### *([^#\n][^\n]*)")  # GSM8K's mark, or a Markdown heading.
_BOXED = re.compile(r"\\(boxed|fbox)\b")
_LATEX_WORDS = re.compile(r"\\(text\w*|math\w+|mbox|operatorname|begin|end)\{[^{}]*\}|\\[a-zA-Z]+")
_HAN = re.compile(r"[\u2e80-\uffff]+")  # These scripts put no space between a word and a number.
_WORD = re.compile(rf"[^\W\d_]{{2}}([^\W\d_]| +\w)|[a-zA-Z]: |{_HAN.pattern}")
_CODE = re.compile(r"[0-9]+(-[0-9]+)+|[0-9]+(/[0-9]+){2}")  # A date or a code is no subtraction.
_SECONDS = 5


def same_final_answer(prediction: str, reference: str) -> bool:
    """Whether two texts end in mathematically equal answers. A `<think>` block does not count.

    A text's final answer is what `####` or `\\boxed` marks. Without a mark it is the whole text if
    that is only a formula, and otherwise the number or formula that `math-verify` finds in it.
    """
    import math_verify

    found, expected = _parsed(prediction), _parsed(reference)
    if found and expected and re.fullmatch(r"[^\W\d_]{2,}", word := str(expected[-1]).lower()):
        # As a product of letters, "on" would equal "no".
        return re.sub(r"\\\w+|\W", "", str(found[-1])).lower() == word
    return math_verify.verify(list(expected), list(found), timeout_seconds=_timeout())


def marks_final_answer(text: str) -> bool:
    answer = split_thought(text).answer.strip()
    return bool(_after_hashes(answer) or _BOXED.search(answer))


def final_answer(text: str) -> str | None:
    """Returns a text's final answer in a normal form, or None if it has none."""
    import sympy

    value = next(iter(_parsed(text)), "")
    try:
        found = str(sympy.Rational(str(value)) if isinstance(value, sympy.Float) else value)
    except ValueError:  # Python prints no number of over 4,300 digits.
        found = str(_parsed(text)[-1])
    return found if re.search(r"\w", found) else None


@functools.lru_cache(maxsize=2**14)
def _parsed(text: str) -> tuple[Any, ...]:
    import math_verify

    answer = re.sub("</?answer>", " ", split_thought(text).answer).strip()
    answer = re.sub(r"\u2212\$?|(?<!\S)-\$(?=\d)", "-", answer)
    answer = (_after_hashes(answer) or answer).strip("* ")
    if _CODE.fullmatch(answer):
        return (answer,)
    found = []
    if _BOXED.search(answer) or not _is_formula(answer):
        found = math_verify.parse(_HAN.sub(r" \g<0> ", answer), parsing_timeout=_timeout())
    if not found and "\n" not in answer:  # It is a formula, or a word such as "even".
        bare = re.sub(r"\\?\$", "", answer).rstrip(".")
        found = math_verify.parse(f"\\boxed{{{bare}}}", parsing_timeout=_timeout())
    return tuple(found)


def _after_hashes(text: str) -> str:
    """A heading has words and text below it, or comes before a box."""
    marks = [x for x in _HASHES.finditer(text) if x.end() == len(text) or _is_formula(x[1])]
    return marks[-1][1].strip() if marks and not _BOXED.search(text, marks[-1].end()) else ""


def _is_formula(text: str) -> bool:
    return "\n" not in text and not _WORD.search(_LATEX_WORDS.sub("", text))


def _timeout() -> Any:
    """`math-verify` stops itself with a signal, which only the main thread can take."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
