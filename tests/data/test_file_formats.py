import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile

import pyarrow.parquet
import pytest
from fsspec.compression import zstd
from helpers import puzzles
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.data import Task
from diffcanvas.data.sudoku import Sudoku

PAIRS = puzzles(3, seed=5)
(P, S), (_, OTHER), _ = PAIRS


def rows_of(digits):
    return [digits[i : i + 9] for i in range(0, 81, 9)]


def ruled(digits):
    rows = [" | ".join(" ".join(row[i : i + 3]) for i in (0, 3, 6)) for row in rows_of(digits)]
    rule = "------+-------+------"
    return "\n".join([*rows[:3], rule, *rows[3:6], rule, *rows[6:], ""]).replace("0", ".")


def dots(digits):
    return digits.replace("0", ".")


FORMATS = {
    "kaggle 1m": ("quizzes,solutions", lambda p, s: f"{p},{s}"),
    "kaggle 3m": ("id,puzzle,solution,clues,difficulty", lambda p, s: f"1,{dots(p)},{s},25,2.2"),
    "extreme": ("source,question,answer,rating", lambda p, s: f'"a, b",{dots(p)},{s},0'),
    "qqwing csv": ("Puzzle,Solution,", lambda p, s: f"{dots(p)},{s},"),
    "qqwing lines": ("", lambda p, s: f"{dots(p)}\n{s}\nDifficulty: Easy"),
    "spreadsheet": ("\ufeffMy set;\r\n;\r\n SOLUTION ;Puzzle", lambda p, s: f'"{s}";"{p}"\r\n;'),
    "tabs": ("puzzle\tnote", lambda p, s: f'{p}\t"two\nlines"'),
    "joined files": ("", lambda p, s: f"puzzle,solution\n{p},{s}"),
    "headerless": ("", lambda p, s: f"{s},{p}"),
    "one column": ("Puzzle", lambda p, s: p),
    "comments": ("3", lambda p, s: f"# next\n\n{dots(p)}  # hard"),
    "rated": ("", lambda p, s: f"000000012345 {p}  7.1"),
    "dashes": ("", lambda p, s: p.replace("0", "-")),
    "a cell a column": ("", lambda p, s: ",".join(p)),
    "titled grids": ("", lambda p, s: "\n".join(["Grid 01", *rows_of(p)])),
    "ruled grids": ("Sudoku, easy", lambda p, s: ruled(p)),
    "sheet grids": (
        "",
        lambda p, s: "\n".join(",".join(row).replace("0", "") for row in rows_of(p)),
    ),
    "json": ("", lambda p, s: json.dumps({"Puzzle": " ".join(p), "solution": int(s)})),
    "json lists": (
        "",
        lambda p, s: json.dumps({"puzzle": [list(map(int, row)) for row in rows_of(p)]}),
    ),
}


def read(task, path, content, *args):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [
        pair for c in task.read(str(path), *args) for pair in zip(c.inputs, c.answers, strict=True)
    ]


def read_puzzles(path, content, *args):
    return [(p[::2], s[::2]) for p, s in read(Sudoku(), path, content, *args)]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_puzzles(tmp_path, name):
    header, line = FORMATS[name]
    assert (
        read_puzzles(tmp_path / "f", "\n".join([header, *(line(*pair) for pair in PAIRS)])) == PAIRS
    )


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("puzzles.txt", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", zstd.compress),
        ("zip", zipped),
    ],
)
def test_a_compressed_file_is_read_and_a_cut_one_refused(tmp_path, suffix, compress):
    content = compress("\n".join(p for p, _ in PAIRS).encode())
    assert read_puzzles(tmp_path / f"f.{suffix}", content) == PAIRS
    with pytest.raises(ValueError, match=f"Cannot read .*f.{suffix}"):
        read_puzzles(tmp_path / f"f.{suffix}", content[:-20])


@pytest.mark.parametrize("header", ["puzzle,solution", ""])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (f"{P[1:]},{S}", "80 cells"),
        (f"{P},{S}1", "82 cells"),
        (f"{P[:80]}a,{S}", "the character 'a'"),
        ("9.60405E+80,9.68425E+80", "a spreadsheet saved"),
        (f"{P},{OTHER}", "contradicts the clues"),
        ("99" + "0" * 79 + ",", "9 stands twice in row 1"),
        (S[:9] + "0" * 72 + ",", "more than one solution"),
        ("123456780" + "0" * 8 + "9" + "0" * 63 + ",", "no solution"),
        ("total,3", "puzzle"),
        (f",{S}", "no puzzle"),
    ],
)
def test_a_bad_row_is_refused_by_line_and_cause_or_skipped(tmp_path, header, row, cause):
    content, skipped = f"{header}\n{P},{S}\n{row}\n{P},{S}\n", []
    with pytest.raises(ValueError, match=f"f.csv, line 3: .*{re.escape(cause)}"):
        read_puzzles(tmp_path / "f.csv", content)
    assert read_puzzles(tmp_path / "f.csv", content, skipped.append) == [(P, S)] * 2
    assert len(skipped) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no puzzles"),
        ("puzzle,solution\n", "no puzzles"),
        ("\n".join(["Grid 1", *rows_of(P)[1:], "Grid 2", *rows_of(P)]), "line 2: the grid has 8"),
        (f'puzzle,note\n{P},"open\n{P},x', "line 2: this is not valid CSV"),
        (f"puzzle,solution\n#N/A,{S}\n{P},", "line 2: the puzzle has the character '#'"),
        (f"{P[:35]}\n{P}", "line 1: the line has 35 cells"),
        (gzip.compress(P.encode()), "NUL"),
        ("1" * (2**20 + 1), "line 1: the line is over the limit"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_puzzles(tmp_path / "f", content)


TEXT = st.text(st.sampled_from('ab ,;"\t\n\r{}#é\u2028=1'), max_size=12)


@given(
    st.lists(st.tuples(TEXT.filter(str.strip), TEXT.filter(str.strip)), min_size=1, max_size=4),
    st.sampled_from(",;\t{"),
)
def test_text_survives_csv_and_json_lines_exactly(tmp_path_factory, pairs, kind):
    if kind == "\t":  # With tabs as well as line breaks, a quoted cell can look like whole rows.
        pairs = [tuple(text.replace("\t", " ") for text in pair) for pair in pairs]
    file = io.StringIO()
    if kind == "{":
        file.writelines(
            json.dumps({"prompt": p, "response": r}, ensure_ascii=False) + "\n" for p, r in pairs
        )
    else:
        csv.writer(file, delimiter=kind).writerows(
            [["A title"], [], ["Prompt", "Response"], *pairs]
        )
    assert read(Task(), tmp_path_factory.mktemp("text") / "f", file.getvalue()) == pairs


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a", "response": "b"}\n{"prompt": "a"}', "line 2: the 'response' is missing"),
        ('{"prompt": ["a"], "response": "b"}', "line 1: the 'prompt' is not text"),
        ("prompt,response\nhello, you,hi", "line 2: the row has 3 fields"),
        ('prompt,response\n"open,hi\nmore,rows', "line 2: this is not valid CSV"),
        (b"prompt,response\ncaf\xe9,hi", "line 2: the text is not UTF-8"),
        ('"prompt": "a"}\n{"prompt": "a", "response": "b"}', "line 1: JSON Lines needs"),
        ("hello,hi\na,b", "The columns are 'hello', 'hi'"),
    ],
)
def test_a_bad_text_row_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(Task(), tmp_path / "f", content)


def test_parquet_serves_every_task_and_names_a_bad_row(tmp_path):
    path = str(tmp_path / "a.PARQUET")
    columns = {"Question": [dots(P), None, "1" * 81], "answer": [S, None, S], "id": [1, None, 3]}
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    faults = []
    (chunk,) = Sudoku().read(path, faults.append)
    assert (chunk.inputs, chunk.answers) == ([" ".join(P)], [" ".join(S)])
    assert faults == [f"{path}, row 3: the clues conflict: the digit 1 stands twice in row 1."]
    (chunk,) = Task(features=("question", "id")).read(path)
    assert (chunk.answers, chunk.where(1)) == (("1", "3"), f"{path}, row 3")
    (tmp_path / "a.PARQUET").write_bytes((tmp_path / "a.PARQUET").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"Cannot read .*PARQUET"):
        list(Task().read(path))


def test_a_json_text_on_one_long_line_keeps_a_piece_that_looks_like_a_comment(tmp_path):
    rows = [{"prompt": "a" * 600_000, "response": "b"}, {"prompt": "c", "response": "@# d"}]
    rows[1]["prompt"] *= 2**20 + 1 - json.dumps(rows).index("@")
    rows[1]["response"] = "e# d"
    text = json.dumps(rows)
    assert text[2**20 + 1 :].startswith("# d")  # Where the line is split.
    (tmp_path / "rows.json").write_text(text)
    chunks = Task().read(str(tmp_path / "rows.json"))
    assert [answer for chunk in chunks for answer in chunk.answers] == ["b", "e# d"]
