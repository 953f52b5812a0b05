"""Builds prompts from a checkpoint's chat template, rendered as `transformers` would render it.

For single-turn prompts, the template is rendered once, with a marker in place of the user's text.
This separates the template's text, which may hold control tokens, from the user's, which may not.
A longer conversation is rendered whole, since a template may rewrite earlier turns.
"""

import datetime
import functools
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
import numpy as np

from ...common.errors import UserError, first_line
from ...common.shapes import Int
from ..conversations import Turn, Turns, transcript
from .template import Prompt, Template
from .tokenizer import Tokenizer

_MARKER = "\ue000text\ue000"
_PROBE = " \n A 'b' <c> & \"d\"\n\n{é}\t"
_REMEDY = "Write the prompt out in the datasets' prompt_template instead."


def gemma_turns(system: str = "") -> str:
    """Returns the prompt that Gemma 4's chat template renders, without its BOS."""
    return _gemma_turns(_with_system(system, [Turn("user", "{text}")]))


def prompt_for(tokenizer: Tokenizer, system: str = "") -> Prompt:
    """Returns the prompt for one user turn. It also works if there is no chat template."""
    if "{text}" in system:
        raise UserError("A system_prompt cannot hold {text}. " + _REMEDY)
    chat_prompt = functools.partial(Prompt, from_chat=True, system=system)
    if not tokenizer.chat_template:
        if "<|turn>" in tokenizer.controls:
            return chat_prompt(gemma_turns(system), trim=True)
        plain = system + "\n\n{text}\n" if system else "{text}\n"  # The model has no chat format.
        return Prompt(plain, trim=True)
    marked, probed = (render(tokenizer, system, text) for text in (_MARKER, _PROBE))
    for trim in (False, True, "end") if marked.count(_MARKER) == 1 else ():
        # A chat template writes its own BOS, if it wants one.
        prompt = chat_prompt(marked.replace(_MARKER, "{text}"), bos=False, trim=trim)
        if probed == marked.replace(_MARKER, prompt.trimmed(_PROBE)):
            return prompt
    raise UserError(f"The chat template drops, repeats or rewrites the user's text. {_REMEDY}")


def encode_turns(template: Template, turns: Turns) -> Int[np.ndarray, "length"]:
    """Tokenizes a conversation. A prompt that is not a chat template gets it as a transcript."""
    if len(turns) == 1 or not template.prompt.from_chat:
        return template.encode(transcript(turns))
    protected = [Turn(role, template.protect(content)) for role, content in turns]
    protected = _with_system(template.prompt.system, protected)
    if not template.tokenizer.chat_template:
        return template.encode_protected(_gemma_turns(protected))
    return template.encode_protected(render_turns(template.tokenizer, protected))


def render(tokenizer: Tokenizer, system: str, text: str) -> str:
    return render_turns(tokenizer, _with_system(system, [Turn("user", text)]))


def render_turns(tokenizer: Tokenizer, turns: Sequence[Turn]) -> str:
    try:
        return _compiled(tokenizer.chat_template).render(
            messages=[turn._asdict() for turn in turns],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_raise,
            strftime_now=datetime.datetime.now().strftime,
            **tokenizer.named_tokens,
        )
    except Exception as error:  # A template can raise anything that Python can.
        raise UserError(f"The chat template failed: {first_line(error)}\n{_REMEDY}") from None


def _with_system(system: str, turns: list[Turn]) -> list[Turn]:
    """Prepends the config's system turn, unless the conversation has its own."""
    return [Turn("system", system), *turns] if system and turns[0].role != "system" else turns


def _gemma_turns(turns: Sequence[Turn]) -> str:
    named = ((role.replace("assistant", "model"), content.strip()) for role, content in turns)
    return "".join(f"<|turn>{role}\n{text}<turn|>\n" for role, text in named) + "<|turn>model\n"


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    """Compiles a chat template in Jinja's sandbox, because it is untrusted code."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the model's turns for `transformers`, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which would escape HTML characters."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
