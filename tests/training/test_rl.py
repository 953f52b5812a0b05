"""Jobs of reinforcement learning, their rewards and their files of prompts."""

import json
import math
import shutil
import sys
import types

import jax
import numpy as np
import pytest
from helpers import (
    TINY_TEXT,
    examples,
    opened,
    read_curves,
    read_results,
    run,
    saved_steps,
    scalars,
    start_without_training,
    trainer_of,
    weights,
    write_pairs,
)
from reports import page_of

import diffcanvas
from diffcanvas.common.errors import UserError
from diffcanvas.data import Task
from diffcanvas.data.countdown import Countdown
from diffcanvas.data.store.prompt_files import as_dataset
from diffcanvas.data.store.source import BagzSource, read_examples
from diffcanvas.data.sudoku import Sudoku4x4
from diffcanvas.evaluation.scorers.reward import Reward, RewardError
from diffcanvas.evaluation.scorers.scores import Unfinished
from diffcanvas.inference import usage
from diffcanvas.training.cfg import building, files
from diffcanvas.training.rl.batches import Batches
from diffcanvas.workdir.folder import Workdir

STEPS = 30


@pytest.fixture(scope="module")
def rewards():
    """The user's module. `short` fails at the call that `fails_at` numbers."""

    def short(prompt, answer, row):
        module.calls += 1
        assert row["Price List"] == [int(prompt[3:]), 1]
        return 1 / (module.calls != module.fails_at) - len(answer) / 4

    module = sys.modules["my_rewards"] = types.ModuleType("my_rewards")
    module.short, module.calls, module.fails_at = short, 0, None
    yield module
    del sys.modules["my_rewards"]


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origin")
    data = write_pairs(folder / "data", [(f"{i}", "abc"[: i % 4] or "d") for i in range(60)])
    flags = [f"--cfg.aux.data={data}", "--cfg.num_train_steps=200", "--cfg.evaluate_at_end=False"]
    flags += ["--cfg.model.objective.noise=MaskingNoise", "--sampler=Margin(steps=2)"]
    flags += ["--cfg.model.objective.self_conditioning=0.0"]
    flags += ["--cfg.model.backbone.self_conditioning=False", "--cfg.train_ds.batch_size=4"]
    run("train", *TINY_TEXT[:-1], *flags, f"--cfg.workdir={folder}/run")
    rows = [{"prompt": f"<b>{i}", "Price List": [i, 1]} for i in range(40)]
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def flags_for(origin):
    return [
        *("--cfg=rl", f"--cfg.warm_start={origin}/run", f"--cfg.aux.data={origin}/prompts.jsonl"),
        *("--cfg.aux.reward=my_rewards:short", "--cfg.aux.learning_rate=0.01"),
        *(f"--cfg.num_train_steps={STEPS}", "--cfg.log_metrics_every=10"),
    ]


@pytest.fixture(scope="module")
def improved(origin, rewards):
    run("train", *flags_for(origin), f"--cfg.workdir={origin}/rl")
    return origin / "rl"


def test_a_user_s_reward_on_a_file_of_prompts_is_learnt(improved):
    first, *_, last = read_curves(improved)
    assert last["metrics/reward"] > first["metrics/reward"] + 0.15
    assert max(row["metrics/replay_kl"] for row in read_curves(improved)) < 1e-8
    before, after = read_results(improved)
    (scores,) = after.metrics.values()
    assert (before.step, after.step, scores["count"], scores["trained_on"]) == (0, STEPS, 4, 0)


def test_the_curves_and_attempts_are_in_tensorboard_and_the_report(improved):
    names = ("reward", "entropy", "answer_tokens", "groups_without_signal", "replay_kl")
    logged = scalars(improved / "train")
    assert all(list(logged[f"metrics/{name}"]) == [0, 10, 20, 30] for name in names)
    assert "Prompt: &lt;b&gt;" in str(logged["attempts"][10])
    page = page_of(improved)
    (line,) = page.chart("Reward").lines.values()
    assert line["y"] == pytest.approx([x["metrics/reward"] for x in read_curves(improved)], 1e-3)
    (section,) = page.root.xpath("//section[@id='reinforcement']")
    assert [x.text[:3] for x in section.xpath(".//div[dt='Prompt']/dd")] == ["<b>"] * 4


def test_a_reward_that_fails_saves_the_job_which_then_resumes_exactly(
    origin, improved, rewards, tmp_path, capsys
):
    rewards.calls, rewards.fails_at = 0, 400
    message = r"(?s)raised ZeroDivisionError.*test_rl.py, line.*Prompt: <b>\d+\n.*Step \d+ is saved"
    with pytest.raises(UserError, match=message):
        run("train", *flags_for(origin), f"--cfg.workdir={tmp_path}")
    assert 10 < saved_steps(tmp_path)[0] < 20
    run("train", f"--cfg.workdir={tmp_path}")
    jax.tree.map(np.testing.assert_array_equal, *(weights(x, STEPS) for x in (tmp_path, improved)))
    whole, broken = ([x["metrics/reward"] for x in read_curves(y)] for y in (improved, tmp_path))
    assert broken == whole
    assert (tmp_path / "attempts.jsonl").read_text() == (improved / "attempts.jsonl").read_text()
    table = capsys.readouterr().out.partition("Before reinforcement learning")[2].splitlines()
    assert [line.split()[1:3] for line in table[3:5]] == [["before", "reward"], ["after", "reward"]]


def test_predicting_and_exporting_need_no_reward(improved, rewards, tmp_path, capsys):
    (file := tmp_path / "new.txt").write_text("one\ntwo\n")
    run("predict", improved, file, "--json")
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == ["one", "two"]
    assert "my_rewards" not in json.dumps(usage.record(diffcanvas.load(improved).parts))
    with pytest.raises(UserError, match="RewardScorer"):
        usage.as_config({"class": "RewardScorer", "reward": "os:system"}, "a stranger's export")


def test_a_plan_has_the_replay_and_the_engine(origin, capsys):
    run("plan", *flags_for(origin), "--cfg.reinforcement.slots=16", "--json")
    plan = json.loads(capsys.readouterr().out)
    assert (plan["attempts"], plan["sampler"]["slots"]) == (32, 16)
    assert plan["sampler"]["original_bytes"] == plan["optimizer_bytes"] > 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cfg.aux.reward=nowhere:short", "No module named 'nowhere'"),
        ("--cfg.aux.reward=math:sqrt", "of the prompt, the answer and the row"),
        ("--cfg.aux.reward=checker", "--cfg.aux.response_column"),
        ("--cfg.reinforcement.demonstrations=5", "both or neither"),
        ("--cfg.reinforcement.demonstrations=5 --cfg.reinforcement.start=5", "no answers to take"),
        ("--cfg.reinforcement.group=1", "at least 2"),
        ("--cfg.reinforcement.sampler=DDIM", "cannot replay DDIM"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_it_writes(
    origin, rewards, tmp_path, flag, message
):
    with pytest.raises(UserError, match=message):
        run("train", *flags_for(origin), *flag.split(), f"--cfg.workdir={tmp_path}/run")
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def sliced(tmp_path_factory, sums_data):
    """A run of uniform noise, on a slice of a bare file, whose evaluator's name has a threshold."""
    folder = tmp_path_factory.mktemp("sliced")
    bare = shutil.copy(sums_data / "train.bagz", folder / "a.bagz")
    flags = [f"--cfg.aux.data={bare}", "--cfg.train_ds.slice_stop=20"]
    flags += ["--sampler=Speculative(threshold=0.5)", f"--cfg.workdir={folder}/run"]
    start_without_training(*TINY_TEXT[:-1], *flags)
    return folder / "run"


def recipe_from(origin, workdir, **flags):
    cfg = files.load(f"rl:{origin}", {f"aux.{name}": str(x) for name, x in flags.items()})
    return building.complete(cfg, Workdir(workdir))


def test_a_run_of_uniform_noise_trains_its_encoder_on_its_own_records(sliced, tmp_path):
    recipe = recipe_from(sliced, tmp_path)
    assert recipe.reinforcement.trains_encoder
    assert list(recipe.evals) == ["speculative_threshold0_5"]
    assert list(recipe.train_ds.rows) == list(opened(sliced).parts.train_ds.rows)


def test_other_data_is_split_afresh_and_may_have_references_of_any_length(sliced, tmp_path):
    write_pairs(tmp_path / "new", [(f"{i}", "a long one") for i in range(99)], eval_fraction=0)
    bare = shutil.copy(tmp_path / "new/train.bagz", tmp_path / "b.bagz")
    recipe = recipe_from(sliced, tmp_path / "run", data=bare)
    trained, scored = set(recipe.train_ds.rows), set(recipe.eval_ds.sliced)
    assert scored
    assert sorted([*trained, *scored]) == list(range(99))


def test_a_file_s_columns_serve_only_that_file(sliced, rewards, tmp_path):
    (file := tmp_path / "own.csv").write_text("q,a\n1,2\n3,4\n5,6")
    columns = {"prompt_column": "q", "response_column": "a"}
    recipe = recipe_from(sliced, tmp_path / "run", data=file, reward="my_rewards:short", **columns)
    assert {*next(recipe.train_ds.scan()).answers, *next(recipe.eval_ds.scan()).answers} == {*"246"}
    assert recipe.train_ds.task.prompt_column == ""
    with pytest.raises(UserError, match="prompt_column needs a file"):
        recipe_from(sliced, tmp_path / "run", prompt_column="q")


def test_a_later_job_inherits_the_reward_to_score_but_not_its_losses(improved, tmp_path):
    control = recipe_from(improved, tmp_path, reward="none")
    assert [each.scorer.reward for each in control.evals.values()] == ["my_rewards:short"]
    assert len(control.train_ds.rows) == 36
    assert "train_losses" not in files.load(f"distill:{improved}", {})


def test_an_untuned_checkpoint_can_take_the_place_of_a_run():
    recipe = building.for_planning(files.load("rl:configs/sudoku_lora.py", {}))
    assert (recipe.warm_start, recipe.model.lora.rank) == (None, 8)
    assert Batches(recipe, recipe.reinforcement).sizes() == (8, 8, 256, 256, 256, None)
    with pytest.raises(UserError, match="no pretrained weights"):
        files.load("rl:configs/countdown.py", {})


def test_sudoku_rl_shows_100_solutions_and_no_puzzle_of_the_test_s_kind():
    trainer = trainer_of("--cfg=sudoku_rl", "--cfg.train_ds.default_data.count=600")
    ds, batches = trainer.train_ds, Batches(trainer, trainer.reinforcement)
    assert trainer.model.backbone.layout is None
    assert 8 not in {puzzle.count("0") for chunk in ds.scan() for puzzle in chunk.inputs}
    shown = (batches.at(step, None).batch for step in range(30))
    pairs = {(*p, *c) for x in shown for p, c in zip(x["prompt"], x["canvas"][..., 0], strict=True)}
    assert len(pairs) == 100


GRID = "1 2 3 4 3 4 1 2 2 1 4 3 4 3 2 1"


@pytest.mark.parametrize(
    ("name", "task", "prompt", "reference", "answers"),
    [
        ("checker", Task(), "2+2", "4", {" 4": 1, "It is 4": 0}),
        ("checker", Task(), "2+2", "Two and two.\n#### 4", {"It is 4": 1, "5": 0}),
        ("final_answer", Task(), "1/2", "0.5", {"So \\boxed{1/2}": 1, "2": 0}),
        ("checker", Countdown(), "1,2,3,6", "", {"1+2+3": 1, "1*2*3": 1, "6": 0}),
        (
            "checker",
            Sudoku4x4(),
            "1" + " 0" * 15,
            "",
            {GRID: 1, GRID[2:]: 0, GRID[::-1][:-1] + "2": 0},
        ),
        ("none", Task(), "2+2", "4", {"4": 0}),
    ],
)
def test_the_built_in_rewards(name, task, prompt, reference, answers):
    reward, asked = Reward(name, task), examples([prompt], [reference])
    reward.check(asked)
    assert reward(asked, list(answers), len(answers)) == list(answers.values())
    assert reward(asked, [Unfinished(next(iter(answers)))]) == [None]


@pytest.mark.parametrize("value", [math.nan, -math.inf, None, "1", [1.0], np.array("x")])
def test_a_reward_that_is_no_finite_number_names_its_example(rewards, value):
    rewards.constant = lambda *_: value
    with pytest.raises(RewardError, match=r"(?s)sample, record 0.*Prompt: a\\nb.*Answer: c"):
        Reward("my_rewards:constant", Task())(examples(["a\nb"]), ["c"])


def test_a_file_is_split_by_its_prompts_and_read_again_when_any_column_changes(tmp_path):
    def splits(last):
        lines = [f"q{i % 20};{last if i == 39 else i}" for i in range(40)]
        (file := tmp_path / "rows.csv").write_text("\n".join(["Prompt;Limit", *lines]))
        folder = as_dataset(str(file), Task(keeps_rows=True), {})
        sources = [BagzSource(folder, split) for split in ("train", "eval")]
        return [read_examples(x, Task(), range(len(x))) for x in sources]

    train, held_out = splits("old")
    assert (len(train), len(held_out), set(train.inputs) & set(held_out.inputs)) == (36, 4, set())
    rows = [json.loads(row) for each in splits("new") for row in each.rows]
    assert {"prompt": "q19", "limit": "new"} in rows
