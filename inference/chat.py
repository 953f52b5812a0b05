"""A conversation in a terminal, which shows each answer as it forms."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ..common.errors import UserError
from ..common.phases import say
from ..evaluation import tracing
from ..evaluation.scorers.scores import printable
from ..model.engine.trace import Pass
from .asking.answerer import Answerer
from .asking.options import Options
from .asking.question import Answer, Question

_HELP = "/clear starts a new conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."
_STYLES = {"masked": "dim", "remasked": "dim", "revealed": "bold green", "changed": "bold yellow"}


class Chat:
    """Reads a turn from each line. If the output is no terminal, it prints only the answers.

    Args:
      seed: returns the next answer's, or None for the evaluator's.
    """

    def __init__(
        self, answerer: Answerer, system: str | None, seed: Callable[[], int | None]
    ) -> None:
        self._answerer, self._ds, self._seed = answerer, answerer.evaluator.ds, seed
        if system and not self._ds.task.is_free_text:
            raise UserError("This model takes one prompt at a time, and no --system.")
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns, self._console = self._opening, Console(highlight=False)

    def run(self) -> None:
        self._answerer.driver(1)
        if is_typed := sys.stdin.isatty():
            say(_HELP)
        for line in _lines(is_typed):
            if line.strip() == "/exit":
                return
            if line.strip() == "/help":
                say(_HELP)
                continue
            if line.strip() == "/clear":
                self._turns = self._opening
                continue
            try:
                self._reply(line)
            except (UserError, KeyboardInterrupt) as error:
                if not is_typed:
                    raise
                say(str(error) or "Stopped. That turn is not kept.")

    def _reply(self, line: str) -> None:
        turns = [*self._turns, {"role": "user", "content": line}]
        try:
            (question,) = self._answerer.admit.prompts([turns], Options(seed=self._seed()))
        except UserError as error:
            cause = str(error).removeprefix("prompts[0]: ")
            remedy = " /clear drops the earlier turns." if self._turns != self._opening else ""
            raise UserError(cause[0].upper() + cause[1:] + remedy) from None
        answer = self._answer(question)
        if self._ds.task.is_free_text:
            self._turns = [*turns, {"role": "assistant", "content": answer.text}]
        if answer.finish_reason == "length" and not self._ds.task.is_raw_text:
            say(f"The answer was cut at {answer.tokens:,} tokens. --max_tokens sets that limit.")

    def _answer(self, question: Question) -> Answer:
        is_shown = self._console.is_terminal
        updates = self._answerer.driver(1).updates([question.asked(traced=is_shown)])
        live = Live(console=self._console, transient=True, auto_refresh=False)
        committed: list[int] = []
        with contextlib.closing(updates), live if is_shown else contextlib.nullcontext():
            for update in updates:
                if update.traced:
                    live.update(self._frame(committed, update.traced), refresh=True)
                if not self._answerer.decoder.token_by_token:  # Its canvas is the whole answer.
                    committed = update.completion.tokens
        done, answer = update.completion, question.answer(update.completion)
        print(_harmless(answer.text), flush=True)
        if is_shown:
            figures = f"{len(done.tokens)} tokens in {done.passes} passes, {done.end:.2f} s"
            self._console.print(figures, style="dim")
        return answer

    def _frame(self, committed: list[int], traced: Pass) -> Text:
        """Draws the committed text, and then the canvas. A masked position shows the best guess."""
        (step,) = tracing.as_data([traced], self._ds)
        frame = Text(_harmless(self._ds.admission.replies.spell(committed)))
        for token, state in zip(step["tokens"], step["states"], strict=True):
            frame.append(_harmless(token), _STYLES.get(state))
        lines = frame.wrap(self._console, self._console.width)
        return Text("\n").join(lines[1 - self._console.height :])


def _lines(is_typed: bool) -> Iterator[str]:
    if is_typed:
        import readline  # noqa: F401  It gives `input` its editing keys.
    while True:
        try:
            line = input("> " if is_typed else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_typed:
                raise
            line = ""
            print()
        if line.strip():
            yield line


def _harmless(text: str) -> str:
    """Escapes what would steer a terminal."""
    return "\n".join(map(printable, text.split("\n")))
