"""Instruction sets, conversations and tables, from a file to records."""

import csv
import gzip
import io
import json
import os
import sys
import threading

import pyarrow.parquet
import pytest
from helpers import puzzles, run

from diffcanvas.data import BagzSource, Task, registry
from diffcanvas.data.importing.formats.sources import expand
from diffcanvas.data.store.source import read_examples

TALK = [("system", "Rhyme."), ("user", "cat"), ("assistant", "hat"), ("user", "dog")]
TALK += [("assistant", "log")]
ANSWERED = [(TALK[:2], "hat"), (TALK[:4], "log")]
SHARE_GPT = {"system": "system", "user": "human", "assistant": "gpt"}


def messages(turns, content=str):
    return [{"role": role, "content": content(text)} for role, text in turns]


def parts(text):
    return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]


def user(text, answer):
    return [("user", text)], answer


SHAPES = {
    "pair": ([{"Query": "a", "Output": "b", "source": "web"}], [user("a", "b")]),
    "translation": ([{"source": "a", "target": "b"}], [user("a", "b")]),
    "alpaca": (
        [
            {"instruction": "Sing.", "input": "", "output": "La", "text": "Do: Sing. La"},
            {"instruction": "Add.", "input": "1 2", "output": "3", "text": "Do: Add. 1 2 is 3"},
        ],
        [user("Sing.", "La"), user("Add.\n\n1 2", "3")],
    ),
    "context": (
        [{"context": "Ice is cold.", "question": "Hot?", "answers": {"text": ["No"]}}],
        [user("Hot?\n\nIce is cold.", "No")],
    ),
    "system": (
        [{"system": text, "prompt": "cat", "response": "hat"} for text in ("Rhyme.", "")],
        [ANSWERED[0], user("cat", "hat")],
    ),
    "messages": ([{"prompt": "cat", "messages": messages(TALK)}], ANSWERED),
    "parts": ([{"messages": messages(TALK, parts)}], ANSWERED),
    "sharegpt": (
        [{"conversations": [{"from": SHARE_GPT[role], "value": text} for role, text in TALK]}],
        ANSWERED,
    ),
    "completion": (
        [{"prompt": messages(TALK[:4]), "completion": messages(TALK[4:])}],
        ANSWERED[1:],
    ),
    "unanswered": ([{"messages": messages(TALK[:4])}], ANSWERED[:1]),
    "strings": ([{"conversations": ["cat", "hat"]}], [user("cat", "hat")]),
    "spoken": ([{"conversation": "[A]: hi", "summary": "Hello"}], [user("[A]: hi", "Hello")]),
    "in parts": ([{"prompt": "cat", "output": parts("hat")}], [user("cat", "hat")]),
    "repeated": ([{"prompt": "cat", "response": messages(TALK[1:3])}], [user("cat", "hat")]),
    "truth": ([{"question": "Is it?", "answer": True}], [user("Is it?", "true")]),
}


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


ENCODINGS = {
    "a.jsonl": jsonl,
    "a.json": lambda rows: b"\n" + json.dumps(rows, indent=1).encode(),
    "a.json.gz": lambda rows: gzip.compress(json.dumps(rows).encode()),
    "a.parquet": parquet,
    "a.parquet.gz": lambda rows: gzip.compress(parquet(rows)),
}


def listed(chunks):
    return [(list(c.turns(i)), c.answers[i]) for c in chunks for i in range(len(c))]


def read(path, content, *args, need_answers=True, **columns):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return listed(Task(**columns).read(str(path), *args, need_answers=need_answers))


def records(folder, split):
    source = BagzSource(folder, split)
    return read_examples(source, Task(), range(len(source)))


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_in_each_format_reaches_the_records(tmp_path, shape, name):
    rows, expected = SHAPES[shape]
    (tmp_path / name).write_bytes(ENCODINGS[name](rows))
    run("convert", tmp_path / name, f"--out={tmp_path}/out", "--eval_fraction=0")
    assert listed([records(tmp_path / "out", "train")]) == expected
    version = json.loads((tmp_path / "out/manifest.json").read_text())["format_version"]
    assert version == 2


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('prompt\tresponse\nSay a\t"a"\n"B" is?\tb', [user("Say a", '"a"'), user('"B" is?', "b")]),
        ('prompt\tresponse\na\t"open\nb\tclose"\n', [user("a", '"open'), user("b", 'close"')]),
        ('prompt\tresponse\n"a ""b"""\t"c\n\nd"\ne\tf', [user('a "b"', "c\n\nd"), user("e", "f")]),
        ('prompt\tresponse\na\t"if b:\n\tc"\nd\t"e\nf\tg"',
         [user("a", "if b:\n\tc"), user("d", "e\nf\tg")]),
        ('question,answers\na,"{""text"": [""b""], ""answer_start"": [1]}"', [user("a", "b")]),
        ('"prompt"\t"response"\n"a"\t"b"', [user("a", "b")]),
        ("input,output\nInput,Output\ninput,output\n", [user("Input", "Output")]),
        ('"a, b",prompt,response\n1,c,d', [user("c", "d")]),
        ("Question, the set\n\nQUESTION;ANSWER;\n;;\na;b;\n", [user("a", "b")]),
        ('id,messages\n1,"' + json.dumps(messages(TALK)).replace('"', '""') + '"', ANSWERED),
        ('{"prompt":"a","response":1.50}\n{"response":"d","prompt":"c","context":"x"}',
         [user("a", "1.50"), user("c\n\nx", "d")]),
        ('// Mine\n```json\n[\n\n{"prompt": "a", "response": "b"}\n]\n```', [user("a", "b")]),
        ("```csv\nprompt,response\na,b\n```", [user("a", "b")]),
    ],
)  # fmt: skip
def test_a_file_as_people_save_it(tmp_path, content, expected):
    assert read(tmp_path / "f", content) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("text,source,target\na,web,b", "could be 'source' or 'text'.*'target'.*--prompt_column"),
        ("facts,sentence\na,b", "usual name for the prompt.*'facts', 'sentence'.*--prompt_column"),
        ("prompt,best\na,b", "usual name for the response.*--response_column"),
        ("problem,solution,answer\na,b,c", "response could be 'answer' or 'solution'"),
        (jsonl([{"prompt": "a", "response": "b", "messages": []}]), "'messages' or 'prompt'"),
        (
            jsonl([{"question": "a", "answer": "b"}, {"text": "c", "answer": "d"}]),
            "line 2.*'question'",
        ),
        (
            jsonl(
                [{"input": "a", "output": "b"}, {"instruction": "c", "input": "d", "output": "e"}]
            ),
            "line 1: the 'instruction' is missing",
        ),
        ("en,fr\nproblem,solution\na,b", "columns are 'en', 'fr'"),
        ("question,answers\na,\"{'text': ['b']}\"", "line 2: .*Python's spelling"),
        ('{"prompt": "a", "output": [1, 1, 2]}', "add --response_column=output"),
        ('{"prompt": "a", "output": "b", "image": "c.png"}', "line 1: the row has image"),
        ('{"a": [{"prompt": "a"}], "b": [{"prompt": "b"}]}', "under 'a', 'b'.*--rows"),
        ("puzzle,answer\nWhat has keys?,A piano", "'puzzle', 'answer'.*--prompt_column"),
        ("A line of prose.\nAnother one.", "looks like raw text.*--task=documents.*header"),
        ('[{"prompt": "a", "response": "b"}, {"prompt"', "row 2: this is not valid JSON"),
        ('[{"prompt": "a", "response": "b"}][]', "trailing garbage"),
        ('[{"prompt": "' + "a" * 2**25, "row 1: the row is over the limit"),
        ('prompt,response\n"' + "a\n" * 2**20, "line 2: the quoted row .* over the limit"),
        ('{"prompt": ' + "[" * 500 + "]" * 500 + "}", "limit of 32 levels"),
        ('[{"prompt": ' + "[" * 10**5, "limit of 32 levels"),
        ("", "no rows"),
    ],
    ids=range(21),
)
def test_a_refusal_names_the_cause_and_no_grid(tmp_path, content, words):
    (tmp_path / "f").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=words) as raised:
        run("convert", tmp_path / "f", f"--out={tmp_path}/out")
    assert "cells" not in str(raised.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "'input_audio'"),
        ({"messages": messages(TALK), "images": ["cat.png"]}, "has images"),
        ({"messages": messages([*TALK, ("tool", "4")])}, "turn 6 .* tool"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool"),
        ({"messages": messages([("narrator", "a")])}, "role 'narrator'"),
        ({"messages": messages(TALK[:2])}, "no answer"),
        ({"messages": messages(TALK + TALK[-1:])}, "turn 6 is an answer"),
        ({"messages": messages(TALK), "system": "Shout."}, "another system turn"),
        ({"messages": messages(TALK[1:3] * 513)}, "1,026 turns"),
    ],
)
def test_a_turn_that_is_not_text_is_refused_by_row_or_counted(tmp_path, capsys, row, cause):
    (path := tmp_path / "f").write_bytes(jsonl([{"messages": messages(TALK)}, row]))
    with pytest.raises(ValueError, match=f"f, line 2: .*{cause}"):
        run("convert", path, f"--out={tmp_path}/out")
    run("convert", path, f"--out={tmp_path}/out", "--eval_fraction=0", "--skip_invalid")
    assert "Skipped 1 invalid rows" in capsys.readouterr().out
    assert listed([records(tmp_path / "out", "train")]) == ANSWERED


def test_named_columns_are_all_that_is_used_and_convert_says_so(tmp_path, capsys):
    (path := tmp_path / "f.csv").write_text("Title\nMy Facts,more,context,line\na,b,c,\x1b[2J")
    flags = ["--prompt_column=my facts,more", "--response_column=line", "--eval_fraction=0"]
    run("convert", path, f"--out={tmp_path}/out", *flags)
    said = capsys.readouterr().out
    assert "prompt from 'my_facts' + 'more'; response from 'line'. Left out: 'context'." in said
    assert "Passed over a title, up to line 1." in said
    assert "  prompt: 'a\\n\\nb'\n  response: '\\x1b[2J'" in said
    with pytest.raises(ValueError, match="there is no column 'fact'"):
        read(path, path.read_text(), prompt_column="fact", response_column="line")


def test_with_no_answers_needed_each_row_gives_one_prompt(tmp_path):
    rows = [{"messages": messages(TALK[:end])} for end in (4, 5)]
    assert read(tmp_path / "f", jsonl(rows), need_answers=False) == [(TALK[:4], "")] * 2
    assert read(tmp_path / "f", "Prompt\na b\n", need_answers=False) == [user("a b", "")]
    for content in ("question,topic\na,b\nproblem,solution\n", "question\na\nproblem\n"):
        assert read(tmp_path / "f", content, need_answers=False) == [
            user("a", ""),
            user("problem", ""),
        ]


def test_named_columns_may_lie_inside_others_or_be_lists(tmp_path):
    row = {"pair": {"de": "Ja", "EN": "Yes"}, "hints": ["Yes", "No"], "image": "a.png"}
    columns = {"prompt_column": "pair.de,hints", "response_column": "pair.en"}
    assert read(tmp_path / "f", jsonl([row]), **columns) == [user("Ja\n\nYes\nNo", "Yes")]


def test_a_row_with_stray_quotes_can_be_skipped(tmp_path):
    skipped = []
    assert read(tmp_path / "f", 'prompt,response\n"a" b,c\nd,e', skipped.append) == [user("d", "e")]
    assert "line 2: this is not valid CSV" in skipped[0]


def test_a_pipe_is_not_used_up_to_tell_its_task(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["prompt,response\na,b"], daemon=True).start()
    run("convert", pipe, f"--out={tmp_path}/out", "--eval_fraction=0")
    assert listed([records(tmp_path / "out", "train")]) == [user("a", "b")]


def test_a_turn_of_weight_0_is_context_only(tmp_path):
    turns = messages(TALK)
    turns[2]["weight"] = 0
    assert read(tmp_path / "f", jsonl([{"messages": turns}])) == ANSWERED[1:]


def test_a_conversation_s_examples_share_a_split(tmp_path):
    talks = [[("user", f"a{i}"), *TALK[2:], ("user", f"b{i}"), TALK[2]] for i in range(40)]
    (tmp_path / "f").write_bytes(jsonl({"messages": messages(turns)} for turns in talks))
    run("convert", tmp_path / "f", f"--out={tmp_path}/out", "--eval_fraction=0.5")
    train, held_out = (listed([records(tmp_path / "out", split)]) for split in ("train", "eval"))
    assert len(train) + len(held_out) == 120
    assert not {turns[0] for turns, _ in train} & {turns[0] for turns, _ in held_out}


def test_a_set_keeps_its_own_split_and_its_further_answers(tmp_path, capsys):
    (folder := tmp_path / "set [1]" / "data").mkdir(parents=True)
    files = {"train-1.jsonl": "abb", "train-0.jsonl": "c", "test.jsonl": "bbd", ".old.jsonl": "e"}
    for name, prompts in files.items():
        (folder / name).write_bytes(jsonl({"question": p, "answers": [p, "x"]} for p in prompts))
    for name in ("README.txt", "dataset_info.json", "logo.png"):
        (folder.parent / name).write_text("{")
    run("convert", folder.parent, "--eval", folder / "test.jsonl", f"--out={tmp_path}/out")
    assert "Prompts that stand in both splits: 1." in capsys.readouterr().out
    assert records(tmp_path / "out", "train").inputs == list("cabb")
    assert records(tmp_path / "out", "eval").references() == [("b", "x")] * 2 + [("d", "x")]
    run("convert", folder.parent, f"--out={tmp_path}/all")
    assert records(tmp_path / "all", "train").inputs == list("cabb")
    assert expand(f"{tmp_path}/*/**/train-*") == [f"{folder}/train-{i}.jsonl" for i in (0, 1)]
    with pytest.raises(ValueError, match="no files of examples"):
        expand(f"{tmp_path}/*.csv")


@pytest.mark.parametrize("on_input", [False, True])
def test_the_task_is_told_from_the_content(tmp_path, monkeypatch, on_input):
    ((puzzle, solution),) = puzzles(1)
    sums = io.StringIO()
    csv.writer(sums).writerows([["a", "b"], ["Add " + " ".join("9" * 81), "729"]])
    for content, task in {
        f"question,answer\n{puzzle},{solution}": "Sudoku",
        json.dumps([{"puzzle": puzzle}]): "Sudoku",
        puzzle[1:]: "Sudoku",
        "# About\n" * 500 + puzzle: "Sudoku",
        "1 1 0 0 0 0 0 0 0\n" * 9: "Sudoku",
        "puzzle,solution\n": "Sudoku",
        "Puzzle,Solution\n1200000000000000,": "Sudoku4x4",
        "Puzzle,Solution\n1.03004E+15,1.23434E+15": "Sudoku4x4",
        "id,a,b\n1000000000000023,hi,there": "Text",
        'input,output\nEye,"1 0 0 0\n0 2 0 0\n0 0 3 0\n0 0 0 4\n"': "Text",
        f"input,output\n{puzzle},{solution}": "Sudoku",
        "question,answer\n0110100101101001,8": "Text",
        f"prompt,response\n{puzzle},{solution}": "Text",
        sums.getvalue(): "Text",
    }.items():
        (tmp_path / "f").write_text(content)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        (path,) = expand("-" if on_input else str(tmp_path / "f"))
        assert type(registry.detect(path)).__name__ == task
