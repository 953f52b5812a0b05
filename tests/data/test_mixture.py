import collections
import json

import jax
import numpy as np
import pytest
from helpers import TINY_TEXT, record_of, run, weights, write_pairs
from reports import Page

from diffcanvas.data import CanvasDataset


@pytest.fixture
def paths(tmp_path):
    sets = {"a": [f"a{i}" for i in range(40)], "b": ["b0", "b1", "b2", "b3", "b" * 9]}
    return [
        str(write_pairs(tmp_path / name, [(p, "x") for p in prompts], 0.3 * (name == "a")))
        for name, prompts in sets.items()
    ]


def prompts(mixture, steps, **options):
    sizes = {"batch_size": 8, "prompt_len": 8, "num_canvases": 1, "canvas_size": 4}
    ds = CanvasDataset(bagz_path=mixture, training=True, seed=0, skip_long=True, **sizes | options)
    rows = np.concatenate([ds.training_batch(step)["prompt"] for step in steps])
    return [ds.loaded_tokenizer.decode(row[row > 2].tolist()) for row in rows]


def test_each_set_has_its_share_and_goes_through_all_of_its_records(paths):
    mixture = "{}:0.25, {}:.75".format(*paths)
    seen = prompts(mixture, range(10))
    counts = collections.Counter(seen)
    assert [counts[f"b{i}"] for i in range(4)] == [15] * 4
    assert [count for prompt, count in counts.items() if prompt[0] == "a"] == [1] * 20
    assert prompts(mixture, [7]) == seen[56:64]
    assert len(set(prompts(mixture, range(4), slice_stop=2))) == 4


@pytest.mark.parametrize("name", ["a:1,b", "a,b:1", "a:1,b:0", "a:-1,b:1", "a:1,b:nan"])
def test_weights_that_make_no_sense_are_refused(name):
    with pytest.raises(ValueError, match="weight over 0"):
        prompts(name, [0])


@pytest.mark.usefixtures("paths")
def test_a_mixed_run_resumes_exactly_and_records_what_it_left_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mixture = "--cfg.aux.data=a:1,b:2"
    flags = [*TINY_TEXT, mixture, "--cfg.train_ds.skip_long=True", "--cfg.num_train_steps=4"]
    run("train", *flags, "--cfg.workdir=whole", "--cfg.evaluate_at_end=False")
    run("train", *flags, "--cfg.workdir=parts", "--cfg.stop_after_steps=2")
    run("train", *flags, "--cfg.workdir=parts")
    jax.tree.map(np.testing.assert_array_equal, weights("whole", 4), weights("parts", 4))
    assert record_of("parts").too_long == {"train_ds": 1}
    assert "left out 1 training records" in (tmp_path / "parts/report.html").read_text()

    page = Page(tmp_path / "parts/report.html")
    assert page.cards[0]["data"].startswith("a + b · ")
    assert f"From {tmp_path}/a + {tmp_path}/b (evaluation split)." in page.text

    monkeypatch.chdir("/")
    rows = [{"prompt": prompt, "response": "x"} for prompt in ("a", "b" * 9, "c" * 9)]
    (tmp_path / "f.json").write_text(json.dumps(rows))
    again = ["eval", f"--cfg.workdir={tmp_path}/parts", f"--out={tmp_path}/out"]
    run(*again)
    run(*again, f"--examples={tmp_path}/f.json", "--cfg.eval_ds.skip_long=True")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["entropy_bound"]["too_long"] == 2
    assert "2 more were left out" in (tmp_path / "out/report.html").read_text()
    capsys.readouterr()
    run("predict", tmp_path / "f.json", again[1], "--json", "--cfg.eval_ds.skip_long=True")
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert ["too_long" in line for line in lines] == [False, True, True]
