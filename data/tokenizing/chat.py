"""A prompt from a checkpoint's own chat template, as `transformers` renders it.

The template is rendered once, around a marker in place of the user's text. That keeps what the
template wrote apart from what the user did, so only the first can hold control tokens.
"""

import datetime
import json
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox

from ...common.errors import UserError, first_line
from .template import Prompt
from .tokenizer import Tokenizer

_MARKER = "\ue000text\ue000"
_PROBE = " \n A 'b' <c> & \"d\"\n\n{é}\t"
_REMEDY = "Write the prompt out in the datasets' prompt_template instead."


def gemma_turns(system: str = "") -> str:
    """What Gemma 4's own template gives, after its BOS."""
    opening = f"<|turn>system\n{system.strip()}<turn|>\n" if system else ""
    return opening + "<|turn>user\n{text}<turn|>\n<|turn>model\n"


def prompt_for(tokenizer: Tokenizer, system: str = "") -> Prompt:
    """One user turn, and the opening of the model's. A tokenizer may have no template."""
    if "{text}" in system:
        raise UserError("A system_prompt cannot hold {text}. " + _REMEDY)
    if not tokenizer.chat_template:
        plain = f"{system}\n\n" * bool(system) + "{text}\n"  # For a model that knows no turns.
        return Prompt(gemma_turns(system) if "<|turn>" in tokenizer.controls else plain, trim=True)
    marked, probed = (render(tokenizer, system, text) for text in (_MARKER, _PROBE))
    for trim in (False, True, "end") if marked.count(_MARKER) == 1 else ():
        # A chat template writes its own BOS, if it wants one.
        prompt = Prompt(marked.replace(_MARKER, "{text}"), bos=False, trim=trim)
        if probed == marked.replace(_MARKER, prompt.trimmed(_PROBE)):
            return prompt
    raise UserError(f"The chat template drops, repeats or rewrites the user's text. {_REMEDY}")


def render(tokenizer: Tokenizer, system: str, text: str) -> str:
    """A template is a stranger's code, so it runs in Jinja's sandbox."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    messages = [{"role": "system", "content": system}] if system else []
    try:
        return environment.from_string(tokenizer.chat_template or "").render(
            messages=[*messages, {"role": "user", "content": text}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_raise,
            strftime_now=datetime.datetime.now().strftime,
            **tokenizer.named_tokens,
        )
    except Exception as error:  # A template can raise anything that Python can.
        raise UserError(f"The chat template failed: {first_line(error)}\n{_REMEDY}") from None


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the model's turns for `transformers`, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
