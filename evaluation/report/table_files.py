"""The summary table as CSV, Markdown and LaTeX. In each, users' text stays text."""

import csv
import io
import re
import unicodedata

from ..scorers.scores import printable
from .summary import Summary, Value
from .tables import Table

_FORMULA = re.compile(r"\s*[=+@-]")
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/(?=/)|(?<=www)\.")
_TEX = {char: f"\\{char}" for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "[": "{[}",  # At a row's start, the `\\` before it would take these two as arguments.
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "·": r"$\cdot$",
    "…": r"\dots{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
# By their combining characters: the accents that every TeX font has.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
# `\section` exists once a class is loaded. So the file compiles by itself, and `\input` takes it.
_TEX_FILE = r"""\ifdefined\section
  \def\endofresults{}
\else
  \documentclass{article}
  \usepackage[paperwidth=60cm,paperheight=%dcm,margin=1cm]{geometry}
  \pagestyle{empty}
  \def\endofresults{\end{document}}
  \begin{document}
\fi
\begin{table}[ht]
\centering
\caption{%s}
\sbox0{\begin{tabular}{%s}
\hline
%s
\hline
%s
\hline
\end{tabular}}
\ifdim\wd0>\linewidth
  \ifdefined\resizebox \resizebox{\linewidth}{!}{\usebox0}\else \usebox0 \fi
\else
  \usebox0
\fi
\end{table}
\endofresults
"""


def as_csv(summary: Summary) -> str:
    def inert(value: Value) -> Value:
        """A spreadsheet runs text that begins like a formula, unless an apostrophe precedes it."""
        if not isinstance(value, str):
            return value
        text = printable(value)
        return f"'{text}" if _FORMULA.match(text) else text or None

    records, text = summary.records(), io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), None, quoting=csv.QUOTE_STRINGS)
    writer.writeheader()
    writer.writerows({name: inert(x) for name, x in record.items()} for record in records)
    return text.getvalue()


def as_markdown(summary: Summary) -> str:
    def escaped(text: str) -> str:
        return _MARKUP.sub(r"\\\g<0>", printable(text))

    table = summary.table()
    heading, *rows = (list(map(escaped, row)) for row in texts(table))
    rule = ["---" if index < table.labels else "--:" for index in range(len(heading))]
    lines = [f"| {' | '.join(row)} |" for row in (heading, rule, *rows)]
    return "\n".join([*lines, "", escaped(table.caption), ""])


def as_latex(summary: Summary) -> str:
    table = summary.table()
    heading, *rows = (" & ".join(map(_tex, row)) + r" \\" for row in texts(table))
    columns = "l" * table.labels + "r" * (len(table.columns) - table.labels)
    height = min(8 + len(rows) // 2, 500)
    return _TEX_FILE % (height, _tex(table.caption), columns, heading, "\n".join(rows))


def texts(table: Table) -> list[list[str]]:
    """Returns the heading, and then each row."""
    return [table.columns, *([cell.text for cell in row.values()] for row in table.cells)]


def _tex(text: str) -> str:
    """A character that pdfLaTeX has no letter for is written as its code, such as U+4E2D."""

    def spelled(char: str) -> str:
        letter, *marks = list(unicodedata.normalize("NFD", char))
        if char in _TEX or char.isascii():
            return _TEX.get(char, char)
        if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
            return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
        return f"(U+{ord(char):04X})"

    spelt = "".join(map(spelled, unicodedata.normalize("NFC", printable(text))))
    return re.sub("-(?=-)", "-{}", spelt)  # Two would become a dash.


FORMATS = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}
