"""A number out of range is refused by name, before anything runs."""

import dataclasses
import math
import typing

import pytest
from helpers import small_config, trainer_of

from diffcanvas import data, model
from diffcanvas.data import sudoku

SETTINGS = [
    small_config(),
    model.Lattice(layout=sudoku.layout(), vocab_size=96),
    *(kind() for kind in (model.LoRA, model.MaskingNoise, model.Denoising, model.Rollout)),
    *(kind() for kind in (model.EntropyBound, model.DDIM, model.Margin, model.Search)),
    sudoku.Generated(count=1),
    data.make_sudoku_ds(None, True, 1, seed=0),
]


def is_number(annotation):
    return annotation in (int, float) or any(map(is_number, typing.get_args(annotation)))


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: type(settings).__name__)
def test_every_numeric_field_refuses_nonsense(settings):
    names = [field.name for field in dataclasses.fields(settings) if is_number(field.type)]
    assert names
    for name in names:
        for value in [math.nan, "1", *([] if name.startswith("slice_") else [-1])]:
            with pytest.raises(ValueError, match=rf"\.{name} must be .*, not {value!r}"):
                dataclasses.replace(settings, **{name: value})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("log_metrics_every=0", "log_metrics_every must be a whole number, at least 1, not 0"),
        ("log_summaries_every=0", "log_summaries_every must be"),
        ("num_train_steps=-1", "num_train_steps must be"),
        ("stop_after_steps=-1", "stop_after_steps must be"),
        ("seed=-1", "seed must be"),
        (f"seed={2**64}", "seed must be"),
        ("checkpointer.save_interval_steps=0", "save_interval_steps must be"),
        ("checkpointer.max_to_keep=0", "max_to_keep must be"),
        ("checkpointer.keep_period=0", "keep_period must be"),
        ("checkpointer.save_on_steps=3", "save_on_steps must be a list"),
        ("train_ds.num_workers=-1", "num_workers must be"),
        ("train_ds.seed=-1", "seed must be"),
        ("eval_ds.batch_size=0", "batch_size must be"),
        ("aux.learning_rate=-0.1", "learning_rate must be"),
        ("aux.learning_rate=1e999", "learning_rate must be finite"),
        ("schedules.learning_rate.decay=2", "decay must be"),
        ("evals.margin.run=py::kauldron.kd:evals.EveryNSteps(0)", r"evals.margin.run.n must be"),
        ("model.objective.max_clean=1.5", "max_clean must be a number from 0 to 1"),
        ("model.backbone.config.num_kv_heads=5", "multiple of the number of key heads"),
        ("model.backbone.config.num_experts=2", "top_k_experts from 1 to 2"),
        ("model.backbone.config.attention_types=GX", "an L or a G"),
        ("model.backbone.dtype=int8", "dtype must be"),
    ],
)
def test_a_config_refuses_an_override_out_of_range(override, message):
    with pytest.raises(ValueError, match=message) as raised:
        trainer_of("--cfg=sudoku", f"--cfg.{override}")
    assert len(str(raised.value).splitlines()) == 1
