"""Files in the shapes of public datasets: the whole question is read, and no test row is learnt."""

import json
import re
import shlex

import openpyxl
import pyarrow.parquet
import pytest
from helpers import puzzles, run
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.data import BagzSource, Task
from diffcanvas.data.store.source import read_examples
from diffcanvas.data.sudoku import Sudoku, Sudoku4x4

((P, S), (P2, S2)) = puzzles(2)
FRENCH = "prompt,response\r\nOù ça?,À l'école\r\n"
HI, BYE = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "bye"}
UNLEARNT = ({"loss_weight": 0.0}, {"train": False})
STORY = "Nine boats left the harbour at dawn."


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def stored(folder, split="train", task=None):
    source = BagzSource(folder / "out", split)
    return read_examples(source, task or Task(), range(len(source)))


def convert(folder, content, *flags, name="f"):
    """Returns each training example as its turns' texts, followed by its answer."""
    if content is not None:
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    run("convert", folder / name, f"--out={folder}/out", "--overwrite", "--eval_fraction=0", *flags)
    found = stored(folder)
    return [(*(x for _, x in found.turns(i)), answer) for i, answer in enumerate(found.answers)]


READ = {
    "body": (lines({"Body": "A b.", "Question": "C?", "Answer": 2.0}), [("A b.\n\nC?", "2.0")]),
    "passage": (lines({"question": "Q", "answer": True, "passage": "P"}), [("Q\n\nP", "true")]),
    "index": (
        lines(*({"question": "Q", "choices": [7, 0], "answer": i} for i in (1, 0))),
        [("Q\n\nA. 7\nB. 0", "B"), ("Q\n\nA. 7\nB. 0", "A")],
    ),
    "index from 1": (
        lines(*({"question": "Q", "options": ["x", "y"], "answer": i} for i in (1, 2))),
        [("Q\n\nA. x\nB. y", "A"), ("Q\n\nA. x\nB. y", "B")],
    ),
    "index with a point": (
        lines({"question": "Q", "choices": ["x", "y"], "answer": 0.0}),
        [("Q\n\nA. x\nB. y", "A")],
    ),
    "old Mac lines": ('{"prompt": "a", "response": "b"}\r' * 2, [("a", "b")] * 2),
    "choice spelt out": (
        lines({"question": "Q", "choices": ["1", "0"], "answer": "1"}),
        [("Q\n\nA. 1\nB. 0", "1")],
    ),
    "labelled choices": (
        lines({"question": "Q", "choices": {"text": ["x"], "label": ["1"]}, "answerKey": "1"}),
        [("Q\n\n1. x", "1")],
    ),
    "choices that have letters": (
        lines({"question": "Q", "options": ["A)3", "B)4"], "answer": "B"}),
        [("Q\n\nA)3\nB)4", "B")],
    ),
    "history": (
        lines({"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}),
        [("a", "b"), ("a", "b", "c", "d")],
    ),
    "kto": (
        lines(*({"prompt": "a", "completion": x, "label": x == "b"} for x in "bc")),
        [("a", "b")],
    ),
    "preference": (
        lines({"conversations": [HI], "chosen": BYE, "rejected": BYE | {"content": STORY}}),
        [("hi", "bye")],
    ),
    "loss_weight": (
        lines(*({"messages": [HI, BYE | x, HI, BYE]} for x in UNLEARNT)),
        [("hi", "bye", "hi", "bye")] * 2,
    ),
    "value parts": (
        lines({"messages": [HI, BYE | {"content": [{"type": "text", "value": "b"}]}]}),
        [("hi", "b")],
    ),
    "nan": ('{"instruction": "a", "input": NaN, "output": 0.00000010}', [("a", "0.00000010")]),
    "nan in an array": (
        '[{"instruction": "a\\": NaN,", "input": NaN, "output": 5}]',
        [('a": NaN,', "5")],
    ),
    "object": (lines({"prompt": "a", "output": {"é": [1, 2.5]}}), [("a", '{"é": [1, 2.5]}')]),
    "wrapper": ('{"data": [{"input": "a", "target": "b"}], "context": "c"}', [("a\n\nc", "b")]),
    "keyed": (
        json.dumps({key: {"prompt": key, "response": "b"} for key in "xy"}, indent=1),
        [("x", "b"), ("y", "b")],
    ),
    "one row on many lines": (json.dumps({"messages": [HI, BYE]}, indent=1), [("hi", "bye")]),
    "labels and a rendered copy": (
        lines({"prompt": "a", "response": "b", "explanation": STORY, "text": f"{STORY} a b"}),
        [("a", "b")],
    ),
    "several references": ("id,prompt,response\n1,a,b\n2,a,c\n", [("a", "b"), ("a", "c")]),
    "pandas": (
        '{"prompt": {"0": "a", "2": "c"}, "response": {"0": "b", "2": "d"}}',
        [("a", "b"), ("c", "d")],
    ),
    "aliases": (lines({"question": "a", "answer": {"aliases": ["c"], "value": "b"}}), [("a", "b")]),
    "rejected rows": ("prompt,completion,label,weight\na,b,1,1\nc,d,0,1\ne,f,1,0\n", [("a", "b")]),
    "utf-16": (FRENCH.encode("utf-16"), [("Où ça?", "À l'école")]),
}  # fmt: skip


@pytest.mark.parametrize("name", READ)
def test_a_usual_shape_needs_no_flag(tmp_path, name):
    content, expected = READ[name]
    assert convert(tmp_path, content) == expected


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        (
            lines({"prompt": "a", "Cases": [{"context": x, "output": "d"} for x in "bc"]}) * 2,
            ["--rows=cases"],
            [("a\n\nb", "d"), ("a\n\nc", "d")] * 2,
        ),
        (
            '{"data": [{"parts": [{"qas": [{"question": "q", "answers": [{"text": "t"}]}], "context": "c"}]}]}',  # noqa: E501
            ["--rows=data.parts.qas"],
            [("q\n\nc", "t")],
        ),
        ('{"train": [{"input": "a", "output": "b"}], "test": [{"input": "c"}]}', ["--rows=train"], [("a", "b")]),  # noqa: E501
        ("a;b;c\nd;e;f\n", ["--prompt_column=3,1", "--response_column=2"], [("c\n\na", "b"), ("f\n\nd", "e")]),  # noqa: E501
        ("0,1,2\na,b,c\n", ["--prompt_column=1", "--response_column=2"], [("b", "c")]),
    ],
)  # fmt: skip
def test_flags_name_nested_rows_and_columns_with_no_header(tmp_path, content, flags, expected):
    assert convert(tmp_path, content, *flags) == expected


@pytest.mark.parametrize(
    ("content", "first"),
    [
        (lines({"question": "Q", "story": STORY, "answer": "9"}), (f"Q\n\n{STORY}", "9")),
        (lines({"question": "Q", "hints": ["up", "on"], "answer": "up"}), ("Q\n\nup\non", "up")),
        ("question,A,B,answer\nQ,1,2,B\n", ("Q\n\nA. 1\n\nB. 2", "B")),
        ("question,answer0,answer1,output\nQ,x,y,1\n", ("Q\n\n0. x\n\n1. y", "1")),
        (lines({"question": "Sum", "values": [3, 4], "answer": 7}), ("Sum\n\n3\n4", "7")),
        ("instruction,text,output\nTranslate,yes,oui\n", ("Translate\n\nyes", "oui")),
        ("prompt,Into Language,response\nyes,de,ja\nyes,fr,oui\n", ("yes\n\nde", "ja")),
        ("instruction,input,type,output\na,b,x,c\na,b,y,d\n", ("a\n\nb\n\nx", "c")),
        (lines({"prompt": "a", "output": ["b", "c"]}), ("a", "b")),
        (FRENCH.encode("cp1252"), ("Où ça?", "À l'école")),
        ('[{"prompt": "é", "response": "b"}]'.encode("cp1252"), ("é", "b")),
    ],
)
def test_the_first_flag_that_a_refusal_advises_reads_the_whole_question(tmp_path, content, first):
    with pytest.raises(ValueError, match="--") as refusal:
        convert(tmp_path, content)
    flag = re.search(r"--\w+=('[^']*'|\w+)", str(refusal.value))[0]
    assert convert(tmp_path, content, *shlex.split(flag))[0] == first


def test_a_label_that_differs_on_a_rare_repeat_is_left_out(tmp_path):
    rows = [{"prompt": f"p{i % 40}", "response": f"r{i}", "genre": i // 40} for i in range(41)]
    assert len(convert(tmp_path, lines(*rows))) == 41


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,response\na,b\nc, \n", "line 3: the response is empty"),
        (lines({"question": "a", "answers": {"text": []}}), "line 1: the response is empty"),
        (lines({"question": "", "choices": ["x"], "answer": 0}), "the 'question' is empty"),
        ("Who?,Ann,B\nWhy?,So,A\n", "no header"),
    ],
)
def test_an_empty_response_or_a_missing_header_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        convert(tmp_path, content)


def test_a_file_that_counts_choices_in_two_ways_is_refused_whole(tmp_path):
    rows = [{"question": "Q", "choices": ["x", "y"], "answer": i} for i in (0, 2)]
    with pytest.raises(ValueError, match="line 2: the answer is no choice's number"):
        convert(tmp_path, lines(*rows), "--skip_invalid")


@given(
    st.lists(st.text('a[]{},":\\ \n#é', min_size=1).filter(str.strip), min_size=2, max_size=4),
    st.sampled_from([None, 1]),
    st.sampled_from([list, lambda x: {"v": 1, "rows": x}, lambda x: dict(enumerate(x))]),
)
def test_text_survives_every_layout_of_json(tmp_path_factory, texts, indent, layout):
    path = tmp_path_factory.mktemp("json") / "f"
    path.write_text(
        json.dumps(layout([{"prompt": x, "response": x} for x in texts]), indent=indent)
    )
    assert [list(chunk.inputs) for chunk in Task().read(str(path))] == [texts]


def test_a_workbook_is_read_like_a_table_and_its_sheet_is_chosen(tmp_path):
    book = openpyxl.Workbook()
    for row in (["My set"], [], ["Prompt", "Response"], ['a, "b"\nc', 5], ["d", 0.1 + 0.2]):
        book.active.append(row)
    book.create_sheet("Empty")
    book.save(tmp_path / "f.xlsx")
    expected = [('a, "b"\nc', "5"), ("d", "0.3")]
    assert convert(tmp_path, None, name="f.xlsx") == expected
    book.create_sheet("Grids").append([P, S])
    book.save(tmp_path / "f.xlsx")
    with pytest.raises(ValueError, match=r"'Sheet', 'Empty', 'Grids'.*--rows"):
        convert(tmp_path, None, name="f.xlsx")
    assert convert(tmp_path, None, "--rows=Sheet", name="f.xlsx") == expected
    (chunk,) = Sudoku(rows="Grids").read(str(tmp_path / "f.xlsx"))
    assert chunk.answers == [" ".join(S)]


def test_parquet_from_datasets_has_json_turns_and_named_classes(tmp_path):
    turns = pyarrow.array([json.dumps(HI), json.dumps(BYE)], pyarrow.json_())
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], turns)})
    pyarrow.parquet.write_table(table, tmp_path / "f.parquet")
    assert convert(tmp_path, None, name="f.parquet") == [("hi", "bye")]
    features = {"label": {"names": ["sad", "glad"], "_type": "ClassLabel"}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({"text": list("abc"), "label": [1, 0, -1]}, metadata=about)
    pyarrow.parquet.write_table(table, tmp_path / "f.parquet")
    flags = ["--response_column=label", "--skip_invalid"]
    assert convert(tmp_path, None, *flags, name="f.parquet") == [("a", "glad"), ("b", "sad")]


def test_reasoning_is_stored_as_a_thought(tmp_path):
    assert convert(tmp_path, lines({"messages": [HI, BYE | {"reasoning_content": "hm"}]})) == [
        ("hi", "bye")
    ]
    assert stored(tmp_path).thoughts == ["hm"]


@pytest.mark.parametrize(
    ("task", "rows"),
    [(Task(), [(f"a{i}", "b") for i in range(60)]), (Sudoku(), [(P, S)] * 59 + [(P2, S2)])],
)
def test_a_split_column_decides_the_splits(tmp_path, task, rows):
    marks = ["train"] * 59 + ["Test"]
    table = [f"{prompt},{answer},{x}" for (prompt, answer), x in zip(rows, marks, strict=True)]
    (tmp_path / "f").write_text("\n".join(["question,answer,Split", *table]))
    run("convert", tmp_path / "f", f"--out={tmp_path}/out")
    assert [x.replace(" ", "") for x in stored(tmp_path, "eval", task).inputs] == [rows[-1][0]]


def test_no_held_out_file_of_a_folder_is_trained_on(tmp_path, capsys):
    for name in ("train/0", "validation-0", "test/0"):
        (path := tmp_path / "set" / f"{name}.csv").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"prompt,response\n{name},b")
    for flags, scored in (([], "validation-0"), ([f"--eval={path}"], "test/0")):
        run("convert", tmp_path / "set", f"--out={tmp_path}/out", "--overwrite", *flags)
        assert [stored(tmp_path, x).inputs for x in ("train", "eval")] == [["train/0"], [scored]]
        assert "Left out, as a test split" in capsys.readouterr().out
    (tmp_path / "set/train/0.csv").unlink()
    with pytest.raises(ValueError, match=r"every file is a test split.*--eval_fraction=1"):
        run("convert", tmp_path / "set", f"--out={tmp_path}/other")


@pytest.mark.parametrize("name", ["training/test", "constraint_test", "myTest", "testmini"])
def test_a_test_file_is_known_by_the_innermost_word_of_its_path(tmp_path, name):
    for each in ("train", name):
        (path := tmp_path / "f" / f"{each}.csv").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"prompt,response\n{each},b")
    assert convert(tmp_path, None) == [("train", "b")]


def test_only_whole_copies_are_called_duplicates(tmp_path, capsys):
    convert(tmp_path, "prompt,response\na,b\na,c\na,b\n")
    assert " 1 duplicates" in capsys.readouterr().out


def test_a_saved_game_and_a_closing_line_are_no_puzzles(tmp_path):
    puzzle, solution = ("\n".join(re.findall(".{9}", x)) for x in (P, P[:80] + S[80]))
    for content in (
        f"[Puzzle]\n{puzzle}\n[State]\n{solution}\n",
        f"Puzzle,Solution,\n{P},{S},\n1 puzzle made in 0.2 seconds.,,\n",
    ):
        (tmp_path / "f").write_text(content)
        assert [chunk.inputs for chunk in Sudoku().read(str(tmp_path / "f"))] == [[" ".join(P)]]
    small = {"input": "0214\n1432\n2143\n4321", "output": "3214\n1432\n2143\n4321"}
    (tmp_path / "f").write_text(lines(small))
    run("convert", tmp_path / "f", f"--out={tmp_path}/out", "--eval_fraction=0")
    assert stored(tmp_path, task=Sudoku4x4()).inputs[0].startswith("0 2 1 4 1")


def test_plain_lines_are_prompts_when_no_answers_are_needed(tmp_path):
    (tmp_path / "f.txt").write_text('Hello, world\n\ntext\n"Quoted" start\n')
    (chunk,) = Task().read(str(tmp_path / "f.txt"), need_answers=False)
    assert chunk.inputs == ("Hello, world", "text", '"Quoted" start')
