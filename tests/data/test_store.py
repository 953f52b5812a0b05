import pickle
import shutil

import bagz
import pytest
from etils import epath
from helpers import examples, puzzles, run
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.data import BagzSource, Task
from diffcanvas.data.store import records, writer
from diffcanvas.data.store.source import read_examples
from diffcanvas.data.sudoku import Sudoku


def write(folder, prompts, **options):
    return writer.write_dataset(
        folder, Task(), [examples(prompts)], **{"eval_fraction": 0} | options
    )


def read(path, split="train"):
    source = BagzSource(path, split)
    return read_examples(source, Task(), range(len(source))).inputs


@given(st.text(), st.text())
def test_records_are_tensorflow_s_examples(first, second):
    from tensorflow.core.example import example_pb2

    example = example_pb2.Example.FromString(records.serialize({"a": first, "b": second}))
    assert example.features.feature["b"].bytes_list.value == [second.encode()]
    example.features.feature["other"].int64_list.value.append(3)
    assert records.parse(example.SerializeToString(), ["b", "a"]) == [second, first]


def test_shards_keep_the_order_pickle_and_open_in_bagz_itself(tmp_path):
    write(tmp_path, list("abcdefg"), shards=3)
    assert read(tmp_path) == read(tmp_path / "train@3.bagz") == list("abcdefg")
    assert len(bagz.Reader(tmp_path / "train@3.bagz")) == 7
    assert pickle.loads(pickle.dumps(BagzSource(tmp_path)))[4] == BagzSource(tmp_path)[4]
    with pytest.raises(ValueError, match=r"eval split of .* is empty"):
        read(tmp_path, "eval")


def test_the_split_ignores_order_and_keeps_duplicates_together(tmp_path):
    prompts = [str(i) for i in range(400)]
    assert write(tmp_path / "a", prompts + prompts[:7], eval_fraction=0.25).duplicates == 7
    write(tmp_path / "b", prompts[::-1], eval_fraction=0.25)
    held_out = set(read(tmp_path / "a", "eval"))
    assert held_out == set(read(tmp_path / "b", "eval")) == set(prompts) - set(read(tmp_path / "a"))
    assert 70 < len(held_out) < 130


@given(data=st.data())
def test_any_flipped_bit_or_cut_is_reported_by_file(tmp_path_factory, puzzle_data, data):
    folder = shutil.copytree(puzzle_data, tmp_path_factory.mktemp("flip") / "copy")
    content = bytearray((folder / "train.bagz").read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= 1 << data.draw(st.integers(0, 7))
    (folder / "train.bagz").write_bytes(
        content[: data.draw(st.sampled_from([None, None, place, 0]))]
    )
    for path in (folder, folder / "train.bagz"):
        with pytest.raises(ValueError, match=r"train\.bagz (is corrupt|is empty|has \d)"):
            BagzSource(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "missing"),
        (b"", "empty"),
        (b"not a bagz file", "not a Bagz file"),
        ([b"\xff\xff"], "record 0: it is not a tf.Example"),
        ([records.serialize({"puzzle": "1"})], "record 0: it lacks the feature 'solution'"),
        ([records.serialize({"puzzle": "1", "solution": "1"})], "not 81 digits"),
        (
            [records.serialize({"puzzle": " ".join("0" * 81), "solution": " ".join("1" * 81)})],
            "breaks the rules",
        ),
        ([bytes(2**20 + 1)], "1048577 bytes"),
    ],
)
def test_a_bad_bare_file_is_refused_by_name(tmp_path, content, message):
    path = tmp_path / "bare.bagz"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        with bagz.Writer(path) as file:
            file.write(content[0])
    with pytest.raises(ValueError, match=f"bare.bagz.*{message}"):
        read_examples(BagzSource(path), Sudoku(), [0])


def test_output_is_replaced_only_on_request_and_other_files_stay(tmp_path):
    write(tmp_path, ["old"], shards=2)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="--overwrite"):
        write(tmp_path, ["new"])
    write(tmp_path, ["new"], overwrite=True)
    assert read(tmp_path) == ["new"]
    assert {path.name for path in tmp_path.iterdir()} == {
        "train.bagz",
        "eval.bagz",
        "manifest.json",
        "notes.txt",
    }


def test_a_kill_at_any_move_leaves_a_whole_dataset(tmp_path, monkeypatch):
    write(tmp_path / "out", ["old", "older"], shards=2)
    path_type, snapshots = type(epath.Path(tmp_path)), []
    replace = path_type.replace

    def snapshot_then_replace(path, target):
        snapshots.append(shutil.copytree(tmp_path / "out", tmp_path / str(len(snapshots))))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(path_type, "replace", snapshot_then_replace)
        write(tmp_path / "out", ["new", "newer"], shards=2, overwrite=True)
    assert [read(folder) for folder in snapshots] == [["old", "older"]] + [["new", "newer"]] * 5
    write(snapshots[2], ["again"], overwrite=True)
    assert read(snapshots[2]) == ["again"]


def test_convert_refuses_a_bad_row_and_keeps_the_old_output_or_skips_it_on_request(
    tmp_path, capsys
):
    rows = [",".join(pair) for pair in puzzles(3)]
    (tmp_path / "in.csv").write_text("\n".join(["question,answer", *rows, rows[0][1:]]))
    write(tmp_path / "out", ["old"])
    flags = [tmp_path / "in.csv", f"--out={tmp_path}/out", "--overwrite", "--eval_fraction=0"]
    with pytest.raises(ValueError, match=r"in.csv, line 5: .*80 cells"):
        run("convert", *flags)
    assert read(tmp_path / "out") == ["old"]
    run("convert", *flags, "--skip_invalid")
    assert "line 5" in capsys.readouterr().err
    assert records.parse(BagzSource(tmp_path / "out")[2], ["puzzle"]) == [" ".join(rows[2][:81])]
