"""Raw text: from a user's files to records, tokens and packed batches."""

import csv
import dataclasses
import gzip
import io
import json
import pickle
import tracemalloc

import numpy as np
import pyarrow.parquet
import pytest
from helpers import examples, run, write_sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.common.errors import UserError
from diffcanvas.data import BagzSource, PackedDataset, load_tokenizer
from diffcanvas.data.documents import Documents, parts
from diffcanvas.data.documents.packing import Packer
from diffcanvas.data.store.source import scan

PROSE = "It was late, and the road was long.\n\nNobody spoke; the <eos> lamp went out.\n"
LONG = "".join(f"line {i} of the long café text\n" for i in range(40_000))  # Over a megabyte.


def converted(folder, *files_and_flags):
    """The documents of the training split, and those of the other."""
    run("convert", *files_and_flags, "--task=documents", f"--out={folder}/out", "--overwrite")
    counts, found = json.loads((folder / "out/manifest.json").read_text())["splits"], []
    for split in ("train", "eval"):
        found.append(documents := [])
        source = BagzSource(folder / "out", split) if counts[split]["count"] else []
        for chunk in scan(source, Documents(), range(len(source))):
            for text, part in zip(chunk.inputs, chunk.answers, strict=True):
                documents.append(text if part == "first" else documents.pop() + text)
    return found


def table(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", LONG.encode()),
        ("windows.txt", LONG.replace("\n", "\r\n").encode("utf-16")),
        ("no_suffix.gz", gzip.compress(LONG.encode("utf-8-sig"))),
        ("a.jsonl", f'{json.dumps({"url": "x", "Text": LONG})}\n{{"text": ""}}\n'.encode()),
        ("piped", f"{json.dumps({'content': LONG})}\n".encode()),
        ("strings.json", json.dumps([LONG]).encode()),
        ("strings.jsonl", f'{json.dumps(LONG)}\n""\n'.encode()),
        ("a.json", json.dumps([{"text": LONG}], indent=1).encode()),
        ("a.csv", table([["My texts"], [], ["id", "TEXT"], [1, LONG]], delimiter=";").encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_long_document_keeps_its_last_tenth_for_evaluation(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    cut = len(LONG) - round(len(LONG) / 10)
    assert converted(tmp_path, tmp_path / name, "--shards=3") == [[LONG[:cut]], [LONG[cut:]]]


def test_of_many_documents_whole_ones_are_held_out_and_copies_stay_together(tmp_path):
    texts = [f"{i % 150} " + "word " * (5000 if i % 10 == 0 else 3) for i in range(300)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet")
    train, held_out = converted(tmp_path, tmp_path / "a.parquet", "--eval_fraction=0.3")
    assert sorted(train + held_out) == sorted(texts)
    assert 60 < len(held_out) < 120 and not set(train) & set(held_out)


def test_a_folder_gives_every_text_file_and_only_a_split_s_name_holds_one_out(tmp_path, capsys):
    (folder := tmp_path / "in/inner").mkdir(parents=True)
    names = ["inner/eval.py", "state.txt", "testing.md", "wiki.train.raw", "wiki.valid.raw"]
    for name in [*names, "README", "package.json"]:
        (folder.parent / name).write_text(f"The text of {name}.")
    (folder / "picture.png").write_bytes(b"\x89PNG\0")
    with pytest.raises(UserError, match=r"(?s)picture.png, line 1: .*not text.*--skip_invalid"):
        converted(tmp_path, folder.parent)
    texts = [f"The text of {name}." for name in names]
    assert converted(tmp_path, folder.parent, "--skip_invalid") == [texts[:4], texts[4:]]
    assert "'README'" in (said := capsys.readouterr().err) and "package.json" in said


def test_a_file_in_another_encoding_is_refused_until_that_is_named(tmp_path):
    (file := tmp_path / "a.txt").write_bytes("one\ntwo\ncafé".encode("cp1252"))
    with pytest.raises(UserError, match=r"line 3: the text is not UTF-8"):
        converted(tmp_path, file)
    found = converted(tmp_path, file, "--encoding=cp1252", "--eval_fraction=0")
    assert found == [["one\ntwo\ncafé"], []]


def test_a_table_s_columns_can_be_named_and_its_split_column_is_followed(tmp_path):
    rows = [["title", "verse", "split"], ["A", "one", "train"], ["B", "two", "test"]]
    (file := tmp_path / "a.csv").write_text(table(rows))
    with pytest.raises(UserError, match=r"no column 'text'.*'verse'.*--prompt_column"):
        converted(tmp_path, file)
    assert converted(tmp_path, file, "--prompt_column=title,verse") == [["A\n\none"], ["B\n\ntwo"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", PROSE),
        ("a.md", "[Illustration]\n\n" + PROSE * 9),
        ("one_line", "word " * 300_000),
        ("a.jsonl", '{"text": "It was late.", "url": "x"}\n' * 2),
        ("a.csv", "text\nIt was late.\n"),
    ],
    ids=lambda value: value[:8],
)
def test_prose_without_the_flag_gets_a_message_that_names_it(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match="--task=documents"):
        run("convert", tmp_path / name, f"--out={tmp_path}/out")


def test_converting_holds_only_a_little_of_a_file(tmp_path):
    (file := tmp_path / "a.txt").write_text("word " * 6_000_000)
    tracemalloc.start()
    run("convert", file, "--task=documents", f"--out={tmp_path}/out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


@given(st.lists(st.tuples(st.sampled_from(["a b", "x", "\n", "字", " "]), st.integers(0, 9000))))
def test_parts_lose_nothing_and_do_not_depend_on_the_blocks(runs):
    blocks = [text * count for text, count in runs[:6]]
    found = list(parts.in_parts(blocks))
    assert "".join(found) == "".join(blocks) and found == list(parts.in_parts(["".join(blocks)]))
    assert all(0 < len(part) <= parts.RECORD_CHARS for part in found)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "json"])
def test_a_document_s_parts_get_the_tokens_of_the_whole(tmp_path, chat_checkpoint, kind):
    source = write_sentencepiece(tmp_path / "a.model") if kind == "sentencepiece" else kind
    tokenizer = load_tokenizer(chat_checkpoint if kind == "json" else source)
    texts = list(parts.in_parts([text := "solve the grid, it is the capital\n" * 900]))
    chunk = examples(texts, ["first"] + ["further"] * (len(texts) - 1))
    found = np.concatenate([tokens for _, tokens in parts.tokenized([chunk], tokenizer)])
    assert len(texts) > 3 and found.tolist() == tokenizer.encode(text)


@dataclasses.dataclass
class Numbered:
    """A corpus whose every token says where it stands."""

    lengths: np.ndarray

    def tokens(self, document, start, stop):
        return (100 * (document + 1) + np.arange(self.lengths[document]))[start:stop]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.sampled_from([1, 4, 16]))
def test_an_epoch_has_every_token_in_full_rows_and_no_canvas_spans_two_documents(lengths, size):
    sizes = {"sequence_len": 16, "canvas_size": size, "batch_size": 1}
    packer = Packer(corpora=[Numbered(np.array(lengths))], start=2, eos=1, seed=0, **sizes)
    (count,), seen = packer.sequences, []
    for batch in map(packer, range(count, 2 * count)):
        row, document, is_text = (
            batch["canvas"][0, :, 0],
            batch["document"][0],
            batch["text_mask"][0],
        )
        assert (document.reshape(-1, size) == document[::size, None]).all()
        for number in range(document[-1] + 1):
            own, real = row[document == number], is_text[document == number]
            text = own[own != 1]
            assert (np.diff(text) == 1).all() and (own[: len(text)] == text).all()
            assert len(own) - len(text) <= size and real.sum() == min(len(text) + 1, len(own))
            assert number == 0 or text[0] % 100 == 0
        seen += row[is_text].tolist()
    every = {100 * (i + 1) + place for i, length in enumerate(lengths) for place in range(length)}
    assert set(seen) == every | {1} and seen.count(1) >= len(lengths)
    assert len(seen) < len(every) + len(lengths) + 16


def test_a_batch_follows_from_its_step_alone_and_a_mixture_keeps_its_shares(tmp_path):
    for name, text in (("a", PROSE * 20), ("b", "0123456789" * 50)):
        (tmp_path / f"{name}.txt").write_text(text)
        run("convert", tmp_path / f"{name}.txt", "--task=documents", f"--out={tmp_path / name}")
    sizes = {"prompt_len": 64, "num_canvases": 1, "canvas_size": 4, "sequence_len": 16}
    mixture = f"{tmp_path}/a:3,{tmp_path}/b:1"
    ds = PackedDataset(
        bagz_path=mixture, training=True, batch_size=8, task=Documents(), seed=0, **sizes
    )
    stream, in_a_worker = ds.training_batches(0), pickle.loads(pickle.dumps(ds.batcher))
    batches = [next(stream) for _ in range(30)]
    for step in (29, 3, 17):
        np.testing.assert_equal(in_a_worker(step), batches[step])
    texts = [ds.loaded_tokenizer.decode(x) for batch in batches for x in batch["canvas"][..., 0]]
    assert sum(map(str.isdigit, texts)) == 60 and any("<eos>" in text for text in texts)
    assert {name: x.shape for name, x in ds.element_spec.items()} == {
        name: x.shape for name, x in batches[0].items()
    }
    with pytest.raises(UserError, match=r"canvas_size \(5\) must divide sequence_len \(16\)"):
        dataclasses.replace(ds, canvas_size=5)
