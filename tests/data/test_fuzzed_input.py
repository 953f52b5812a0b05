"""Every parser of ours gives a result or a clear error, whatever it is fed."""

import contextlib
import gzip
import io
import json
import random
import signal
import zipfile

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy
from helpers import examples, puzzles

from diffcanvas.common.errors import UserError
from diffcanvas.data import Task, registry
from diffcanvas.data.store import records
from diffcanvas.data.store.writer import write_dataset
from diffcanvas.data.sudoku import Sudoku, Sudoku4x4
from diffcanvas.data.tokenizing.admission import Admission
from diffcanvas.data.tokenizing.built_in import ByteTokenizer
from diffcanvas.evaluation import SudokuScorer
from diffcanvas.model.checkpoints.tensors import Safetensors

((P, S),) = puzzles(1)
TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"from": "gpt", "value": "b"},
]
ROWS = [{"messages": TURNS, "system": "c"}] * 2


def packed(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("a"), P)


SAMPLES = {
    "puzzles.csv": f'Title\npuzzle,solution\n"{P}",{S}\n{P},\n',
    "grids.txt": "Grid 1\n" + "\n".join([*(P[i : i + 9] for i in range(0, 81, 9)), "--+--", P]),
    "small.txt": "12|..\n..|..\n--+--\n..|..\n..|.1\n1200000000000000 1234341221434321",
    "puzzles.jsonl": json.dumps({"puzzle": [list(map(int, P))], "solution": S}),
    "pairs.tsv": 'system\tprompt\tresponse\na\t"b"\t"c\n""d"""\n\te\tf\n',
    "squad.jsonl": '{"question": "a", "context": "b", "answers": {"text": ["c", 1]}}\n' * 2,
    "talks.json": json.dumps(ROWS, indent=1),
    "talks.jsonl": json.dumps({"prompt": TURNS[:1], "completion": TURNS[1:]}),
    "talks.json.gz": gzip.compress(json.dumps(ROWS).encode(), mtime=0),
    "puzzles.zip": packed(zipped),
    "pairs.parquet": packed(
        lambda file: pyarrow.parquet.write_table(
            pyarrow.table({"question": [P], "answers": [[S]]}), file
        )
    ),
}
PIECES = [*'"\t,;|[]{}\n\r -#.0\\:é\ufeff\0', "null", "[]", "{}", "true", "1E+80", "\\ud800", '""']
TASKS = (Task(), Sudoku(), Sudoku4x4())
ODD = [None, [], {}, 1, True, "", [None], [[]], [{}], {"text": None}, {"role": []}, "["]


def mutated(rng, content):
    data = bytearray(content if isinstance(content, bytes) else content.encode())
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        span = slice(start, start + rng.choice([0, 1, 1, 4, 30]))
        options = [b"", data[span] * 3, rng.randbytes(len(data[span])), rng.choice(PIECES).encode()]
        data[span] = rng.choice(options)
    return bytes(data)


def with_odd_values(rng, value):
    if rng.random() < 0.08:
        return rng.choice(ODD)
    if isinstance(value, dict):
        return {key: with_odd_values(rng, inner) for key, inner in value.items()}
    return [with_odd_values(rng, inner) for inner in value] if isinstance(value, list) else value


def read_in_every_way(path, tasks=TASKS):
    """The number of examples found. Each must be text that a record can hold."""
    count, messages = 0, []
    with contextlib.suppress(UserError):
        registry.detect(str(path))
    for task, need_answers in (*((task, True) for task in tasks), (Task(), False)):
        try:
            for chunk in task.read(str(path), messages.append, need_answers=need_answers):
                task.check(chunk)
                for i, references in enumerate(chunk.references()):
                    records.serialize({"all": [*(text for _, text in chunk.turns(i)), *references]})
                count += len(chunk)
        except UserError as error:
            messages.append(str(error))
    for message in messages:
        assert path.name in message
        assert len(message) < 3000
    return count


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file(tmp_path, name):
    rng, path, sample = random.Random(0), tmp_path / name, SAMPLES[name]
    path.write_bytes(sample if isinstance(sample, bytes) else sample.encode())
    assert read_in_every_way(path)
    for _ in range(100):
        path.write_bytes(mutated(rng, sample))
        read_in_every_way(path)


def test_json_with_values_of_the_wrong_kind(tmp_path):
    rng, path = random.Random(0), tmp_path / "odd.json"
    rows = [ROWS[0], *(json.loads(SAMPLES[n].splitlines()[0]) for n in SAMPLES if "jsonl" in n)]
    found = 0
    for _ in range(300):
        path.write_text(json.dumps([with_odd_values(rng, rng.choice(rows))]))
        found += read_in_every_way(path)
    assert found > 100


def test_a_damaged_safetensors_header_or_record(tmp_path):
    rng, refused = random.Random(0), 0
    header = {"w": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]}}
    whole = safetensors.numpy.save({"w": np.ones((2, 1), np.float32)})
    for _ in range(300):
        odd = json.dumps(with_odd_values(rng, header)).encode()
        for content in (mutated(rng, whole), len(odd).to_bytes(8, "little") + odd + bytes(8)):
            (tmp_path / "model.safetensors").write_bytes(content)
            try:
                Safetensors(tmp_path)
            except UserError:
                refused += 1
        with contextlib.suppress(UserError):
            records.parse(mutated(rng, records.serialize({"a": "b", "c": ["d"]})), ["a"], ["c"])
    assert refused > 200


@pytest.fixture
def no_hanging():
    """Not a measure of speed: on these inputs, quadratic work would take hours."""

    def fail(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGVTALRM, fail)
    signal.setitimer(signal.ITIMER_VIRTUAL, 60)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


@pytest.mark.usefixtures("no_hanging")
@pytest.mark.parametrize("unit", ["-", "_", " ", "[", '"', '""', "1.", "1,", "\t", "\n", "1", "{"])
def test_a_long_run_of_one_thing(tmp_path, unit):
    run = unit * (200_000 // len(unit))
    for content in (f"{run}x\n{P}", f"question\tanswer\n{run}x\t{run}"):
        (path := tmp_path / "long").write_text(content)
        read_in_every_way(path)
    assert SudokuScorer(after_marker=True).extract(run) is None


@pytest.mark.usefixtures("no_hanging")
@pytest.mark.parametrize(
    ("head", "unit"),
    [
        ("", "puzzle,x\n123456789\n"),
        ("prompt,response" + ",c" * 9000 + "\n", "a,b\n"),
        ("prompt\tresponse\n", 'a\t"b\n'),
        ("prompt\tresponse\n", 'a"\t"b\n'),
    ],
    ids=range(4),
)
@pytest.mark.slow
def test_many_rows_of_one_awkward_kind(tmp_path, head, unit):
    (path := tmp_path / "many").write_text(head + unit * 20_000)
    assert read_in_every_way(path, [Task()] if head else [Sudoku()]) >= 40_000 * bool(head)


@pytest.mark.parametrize("suffix", ["gz", "zip", "parquet"])
def test_a_file_that_unpacks_to_too_much_is_refused(tmp_path, suffix):
    path, text = tmp_path / f"bomb.{suffix}", (" " * 9999 + "\n") * 2000
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"prompt": [text]}), path, compression="zstd")
    elif suffix == "gz":
        path.write_bytes(gzip.compress(text.encode()))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a", text)
    with pytest.raises(UserError, match="over 500 times its size"):
        list(Task().read(str(path)))


def test_admission_stops_at_the_first_prompt_that_is_too_long():
    admission = Admission(ByteTokenizer(), "{text}", prompt_len=9, answer_len=9)
    seen, encode = [], admission.encode
    admission.encode = lambda part, **kw: seen.append(len(part)) or encode(part, **kw)
    with pytest.raises(UserError, match="record 0: the prompt has 600001 tokens"):
        admission.admit(examples(["a" * 600_000] * 200))
    assert seen == [1]
    skipped = []
    admitted = admission.admit(examples(["a" * 600_000, "b"] * 3), skipped.append)
    assert (admitted.left_out, len(skipped)) == ([0, 2, 4], 3)
    assert admitted.examples.where(2) == "sample, record 5"


@pytest.mark.parametrize("name", [".staging/notes.txt", ".staging/deep/train.bagz", ".staging"])
def test_a_staging_folder_that_is_not_ours_stays(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="not one that diffcanvas made"):
        write_dataset(tmp_path, Task(), [examples(["a"])], overwrite=True)
    assert (tmp_path / name).read_text() == "mine"
