"""Converts between an answer and the tokens of the model's turn."""

import codecs
import dataclasses
import itertools
import re
from collections.abc import Sequence

import numpy as np

from ...common.shapes import Int
from ..examples import Examples
from ..thoughts import CLOSES, OPENS, Reply, split_thought
from .template import CUT, Prompt, Template
from .tokenizer import Tokenizer

# A data set may end its answers with any of these, whichever the model's own end of turn is.
_ENDS = re.compile(r"<(eos|/s|turn\||end_of_turn|\|(end|endoftext|end_of_text|im_end|eot_id)\|)>")
_THOUGHT_MARKS = {"<|channel>": OPENS, "<channel|>": CLOSES, OPENS: OPENS, CLOSES: CLOSES}


class Replies:
    """An answer gets the tokens that it has in the whole rendered conversation, after the prompt's.

    Attributes:
      end: the token that ends the model's turn. It is no part of an answer's tokens.
      stop_tokens: a sampler stops at any of these.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt) -> None:
        self._tokenizer, self._prompt = tokenizer, prompt
        self.end = tokenizer.pieces.index(prompt.end) if prompt.end else tokenizer.eos
        self.stop_tokens = tuple(dict.fromkeys((*tokenizer.stop_tokens, self.end)))
        self._end_spellings = tuple(
            name
            for name, token in tokenizer.controls.items()
            if token in self.stop_tokens or _ENDS.fullmatch(name)
        )
        # The answer is tokenized after the end of the prompt, whose tokens are then dropped.
        self._form = prompt.reply or "{text}"
        self._context = prompt.template.partition("{text}")[2] if prompt.reply else ""
        self._context_tokens = tokenizer.encode(self._context)
        in_context = Prompt(self._context + self._form, bos=False, trim=prompt.trim_reply)
        self._template = Template(tokenizer, in_context)

    def without_ends(self, examples: Examples) -> Examples:
        """Removes the spelling of a stop token from the end of each answer and reference."""

        def cleaned(text: str) -> str:
            size = len(text)
            while text.endswith(self._end_spellings, 0, stop := _without_space(text, size)):
                size = stop - max(len(x) for x in self._end_spellings if text.endswith(x, 0, stop))
            return text[:size]

        return dataclasses.replace(
            examples,
            answers=list(map(cleaned, examples.answers)),
            other_answers=[tuple(map(cleaned, each)) for each in examples.other_answers],
        )

    def encode(
        self, answers: Sequence[str], thoughts: Sequence[str] = ()
    ) -> list[Int[np.ndarray, "length"]]:
        """A thought is included only if the chat template has a place for it."""
        found, size = self._template.encode_all(answers), len(self._context_tokens)
        if not self._prompt.reply:
            return found
        for i, answer in enumerate(answers):
            form, thought = self._form, ""
            if with_thought := self._prompt.reply_with_thought:
                answer, inside = split_thought(answer) if CLOSES in answer else (answer, "")
                thought = (thoughts[i].strip() if thoughts else "") or inside or ""
                form = with_thought if thought else form
            if thought or answer != answers[i] or not self._follows_context(found[i]):
                found[i] = self._encode(form, answer, thought)
        return [tokens[size:] for tokens in found]

    def encode_opening(self, text: str) -> list[int]:
        """Tokenizes the beginning of an answer, exactly as it is written."""
        turn = self._form.partition("{text}")[0] + self._template.protect(text)
        return self._encode_turn(turn)[len(self._context_tokens) :].tolist()

    def encode_part(self, text: str) -> list[int]:
        """Tokenizes a text from the middle of an answer, so with no space added before it."""
        return self._template.encode_further(text).tolist()

    def spell(self, tokens: Sequence[int], after: Sequence[int] | None = None) -> str:
        """Returns the text that tokens add `after` others, by default after the prompt's end.

        Some tokenizers drop a text's first space, so tokens cannot be decoded by themselves.
        """
        decode = self._tokenizer.decode
        context = self._context_tokens if after is None else list(after)
        whole, start = decode([*context, *tokens]), decode(context)
        return whole[len(start) :] if whole.startswith(start) else decode(tokens)

    def missing_bytes(self, tokens: Sequence[int]) -> int:
        """How many bytes the tokens' last character lacks."""
        if not self._tokenizer.decode(last := tokens[-4:]).endswith("\N{REPLACEMENT CHARACTER}"):
            return 0
        spellings = self._tokenizer.spellings
        reader = codecs.getincrementaldecoder("utf-8")("replace")
        reader.decode(b"".join(spellings[token] for token in last if token < len(spellings)))
        begun = reader.getstate()[0]
        return 2 + (begun[0] >= 0xE0) + (begun[0] >= 0xF0) - len(begun) if begun else 0

    def decode_plain(self, tokens: Sequence[int]) -> str:
        """Decodes an answer that has no thought, whatever it says."""
        return self.spell(tokens).removeprefix(self._form.partition("{text}")[0])

    def decode_unfinished(self, tokens: Sequence[int]) -> Reply:
        """Like `decode`, but leaves out the text that later tokens may still change."""
        (answer, thought), (before, _, after) = self.decode(tokens), self._form.partition("{text}")
        is_thinking = thought is None and self._prompt.template.rstrip().endswith(OPENS)
        if is_thinking or before.startswith(answer):
            answer = ""
        thought = thought and without_partial(thought, [CLOSES]).rstrip()
        return Reply(without_partial(answer, [OPENS, CLOSES, after]), thought)

    def decode(self, tokens: Sequence[int]) -> Reply:
        """Splits generated tokens into the answer and the thought."""
        controls = self._tokenizer.controls
        marks = {controls[name]: mark for name, mark in _THOUGHT_MARKS.items() if name in controls}
        texts: list[str] = []
        for mark, run in itertools.groupby(tokens, marks.get):
            text = mark or self.spell(list(run))
            # Gemma names its channel in the block's first word.
            named = texts[-1:] == [OPENS] and "<|channel>" in controls
            texts.append(text.removeprefix("thought") if named else text)
        answer, thought = split_thought("".join(texts))
        if thought is None and "<|channel>" in controls:
            thought = ""
        before, _, after = self._form.partition("{text}")
        return Reply(answer.removeprefix(before).removesuffix(after), thought)

    def _follows_context(self, tokens: Int[np.ndarray, "length"]) -> bool:
        return tokens[: len(self._context_tokens)].tolist() == self._context_tokens

    def _encode(self, form: str, answer: str, thought: str) -> Int[np.ndarray, "length"]:
        template = self._template
        texts = {"{text}": template.prompt.trimmed(answer), "{thought}": thought}
        turn = re.sub("{text}|{thought}", lambda place: template.protect(texts[place[0]]), form)
        return self._encode_turn(turn)

    def _encode_turn(self, turn: str) -> Int[np.ndarray, "length"]:
        template = self._template
        if self._follows_context(tokens := template.encode_protected(self._context + turn)):
            return tokens
        # The prompt's last token would merge with the answer, which a sampler cannot do.
        return template.encode_protected(self._context + CUT + turn)


def without_partial(text: str, marks: Sequence[str]) -> str:
    """Cuts off an ending that may be the start of a character, or of one of `marks`."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    starts = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    return text[: next((i for i in starts if any(x.startswith(text[i:]) for x in marks)), None)]


def _without_space(text: str, size: int) -> int:
    """Returns the length of `text[:size].rstrip()`, without copying the text."""
    while size and text[size - 1].isspace():
        size -= 1
    return size
