"""Derives a `Prompt` from a checkpoint's chat template, or from a template that the user wrote.

The chat template is rendered a few times, with markers in place of the user's text and the answer.
This separates the template's text, which may hold control tokens, from the user's, which may not.
A longer conversation is rendered whole, since a template may rewrite earlier turns.
"""

import dataclasses
import datetime
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from ...common.errors import UserError, first_line
from ...common.limits import MAX_INPUT_TOKENS
from ...common.shapes import Int
from ..conversations import THOUGHT_KEYS, Turn, Turns, transcript
from . import jinja_process
from .template import Prompt, Template, Trim, trimmed
from .tokenizer import Tokenizer

ENOUGH_TO_REFUSE = 2 * MAX_INPUT_TOKENS  # Tokenizing a conversation may stop at this length.
_TEXT, _THOUGHT, _QUESTION = (f"\ue000{name}\ue000" for name in ("text", "thought", "question"))
_PROBE = " \n A 'b' <c> & \"d\"\n\n{é}\t"
_REMEDY = "Write the prompt out in the datasets' prompt_template instead."
_RESERVED = ("messages", "add_generation_prompt")
_STARTED = datetime.datetime.now().isoformat(timespec="seconds")  # All datasets get the same.


def gemma_turns(system: str = "") -> str:
    """Returns the prompt that Gemma 4's chat template renders, without its BOS."""
    return _gemma_turns(_with_system(system, [Turn("user", "{text}")]))


def written(tokenizer: Tokenizer, template: str, **fields: Any) -> Prompt:
    """Returns the prompt for a template that is written out, with `{text}` for the input.

    If a stop token ends the user's turn there, it ends the model's turn too.
    """
    pieces, after = tokenizer.pieces, template.partition("{text}")[2]
    has_bos = tokenizer.bos is not None and template.lstrip().startswith(pieces[tokenizer.bos])
    stops = [pieces[token] for token in tokenizer.stop_tokens if pieces[token] in after]
    # After a word, the answer is a new word, as it is when it is tokenized by itself.
    continues = after[-1:].isspace() or after.endswith(tuple(tokenizer.controls))
    return Prompt(
        template,
        bos=not has_bos,
        reply="{text}" if continues else None,
        end=min(stops, key=after.index, default=""),
        **fields,
    )


def prompt_for(
    tokenizer: Tokenizer, system: str = "", variables: Mapping[str, Any] | None = None
) -> Prompt:
    """Returns the prompt for one user turn. It also works if there is no chat template."""
    if "{text}" in system:
        raise UserError("A system_prompt cannot hold {text}. " + _REMEDY)
    for name in variables or ():
        if name in _RESERVED or not re.search(
            rf"\b{re.escape(name)}\b", tokenizer.chat_template or ""
        ):
            raise UserError(
                f"template_variables has {name!r}, which the chat template does not take."
            )
    if not tokenizer.chat_template:
        if "<|turn>" in tokenizer.controls:
            return written(tokenizer, gemma_turns(system), trim=True, from_chat=True, system=system)
        plain = system + "\n\n{text}\n" if system else "{text}\n"  # The model has no chat format.
        return written(tokenizer, plain, trim=True)

    # A chat template writes its own BOS, if it wants one.
    given: Any = {"system": system, "variables": variables or {}, "date": _STARTED}
    prompt = Prompt("{text}", bos=False, from_chat=True, **given)

    def ask(text: str) -> str:
        return render(tokenizer, prompt, [Turn("user", text)])

    if (trim := _trim_of(ask)) is None:
        raise UserError(f"The chat template drops, repeats or rewrites the user's text. {_REMEDY}")
    prompt = dataclasses.replace(prompt, template=ask(_TEXT).replace(_TEXT, "{text}"), trim=trim)
    return dataclasses.replace(prompt, **_reply_fields(tokenizer, prompt))


def encode_turns(template: Template, turns: Turns) -> Int[np.ndarray, "length"]:
    """Tokenizes a conversation, or only a part of it that has over `ENOUGH_TO_REFUSE` tokens.

    Each answer of a long conversation is a record with all the turns before it, so tokenizing them
    all would take quadratic time. The part that is tried doubles until it is enough.
    """
    size, enough = 0, 4 * ENOUGH_TO_REFUSE
    for count, (role, content) in enumerate(turns[:-1], 1):
        size += len(content) + 16  # A template adds some characters to each turn.
        if role == "user" and size > enough:
            if len(tokens := _encode_turns(template, turns[:count])) > ENOUGH_TO_REFUSE:
                return tokens
            enough = 2 * size
    return _encode_turns(template, turns)


def render(
    tokenizer: Tokenizer,
    prompt: Prompt,
    turns: Sequence[Turn],
    answer: dict[str, str] | None = None,
) -> str:
    """Renders turns up to where the model begins. With an `answer`, it renders that turn too."""
    messages = [turn._asdict() for turn in _with_system(prompt.system, list(turns))]
    variables = {"tools": None, "documents": None, **tokenizer.named_tokens, **prompt.variables}
    variables["messages"] = [*messages, {"role": "assistant", **answer}] if answer else messages
    variables["add_generation_prompt"] = not answer
    try:
        return jinja_process.render(
            tokenizer.chat_template or "", prompt.date or _STARTED, variables
        )
    except jinja2.TemplateError as error:
        raise UserError(f"The chat template failed: {first_line(error)}\n{_REMEDY}") from None


def spelled(template: Template, turns: Turns) -> str:
    """Returns a conversation's whole prompt, for `Template.encode_protected`.

    A prompt that is not a chat template gets the turns as a transcript.
    """
    prompt = template.prompt
    if len(turns) == 1 or not prompt.from_chat:
        return prompt.template.replace(
            "{text}", template.protect(prompt.trimmed(transcript(turns)))
        )
    protected = [Turn(role, template.protect(content)) for role, content in turns]
    if template.tokenizer.chat_template:
        return render(template.tokenizer, prompt, protected)
    return _gemma_turns(_with_system(prompt.system, protected))


@functools.lru_cache(maxsize=8)
def _encode_turns(template: Template, turns: Turns) -> Int[np.ndarray, "length"]:
    if len(turns) == 1 or not template.prompt.from_chat:
        return template.encode(transcript(turns))
    return template.encode_protected(spelled(template, turns))


def _trim_of(rendered: Callable[[str], str]) -> Trim | None:
    """Finds how a template trims a text. Returns None if it changes the text in any other way."""
    marked, probed = rendered(_TEXT), rendered(_PROBE)
    trims: tuple[Trim, ...] = (False, True, "end") if marked.count(_TEXT) == 1 else ()
    return next((t for t in trims if probed == marked.replace(_TEXT, trimmed(_PROBE, t))), None)


def _reply_fields(tokenizer: Tokenizer, prompt: Prompt) -> dict[str, Any]:
    """Finds what a rendered conversation has between the prompt and the end of the answer."""
    opening = _QUESTION + prompt.template.partition("{text}")[2]
    question = [Turn("user", _QUESTION)]

    def answered(text: str, thought: str = "") -> str:
        thoughts = dict.fromkeys(THOUGHT_KEYS, thought) if thought else {}
        return render(tokenizer, prompt, question, {"content": text, **thoughts})

    def around(whole: str) -> tuple[str, str]:
        """Returns the turn with `{text}` for its answer, and the control token that ends it."""
        before, _, after = whole.partition(_TEXT)
        # Some templates open a new turn in another way than they show a finished one.
        _, found, before = before.rpartition(opening)
        before = before if found else ""
        controls = (name for name in tokenizer.controls if name in after)
        end = min(controls, key=lambda name: (after.index(name), -len(name)), default="")
        return before + "{text}" + (after.partition(end)[0] if end else ""), end

    reply, end = around(answered(_TEXT))
    thinking = around(answered(_TEXT, _THOUGHT))[0]
    if reply == "{text}" and opening.rstrip().endswith("<think>"):  # As DeepSeek-R1's does.
        thinking = _THOUGHT + (reply := "\n</think>\n\n{text}")
    return {
        "reply": reply,
        "reply_with_thought": thinking.replace(_THOUGHT, "{thought}")
        if _THOUGHT in thinking
        else None,
        "trim_reply": _trim_of(answered) or False,
        "end": end,
    }


def _with_system(system: str, turns: list[Turn]) -> list[Turn]:
    """Prepends the config's system turn, unless the conversation has its own."""
    return [Turn("system", system), *turns] if system and turns[0].role != "system" else turns


def _gemma_turns(turns: Sequence[Turn]) -> str:
    named = ((role.replace("assistant", "model"), content.strip()) for role, content in turns)
    return "".join(f"<|turn>{role}\n{text}<turn|>\n" for role, text in named) + "<|turn>model\n"
