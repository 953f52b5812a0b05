"""A small Gemma 4 with Sudoku's layout, which carries its state from pass to pass and searches.

It trains from scratch in about 5 minutes on two CPU cores; docs/results.md has its scores.

python train.py --cfg=configs/sudoku.py
"""

from kauldron import konfig

from diffcanvas.common import editions
from diffcanvas.configs import sudoku_denoising

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import evaluation, model


@konfig.ref_fn
def search_budget(num_train_steps: int) -> int:
    """A trial run gets less. Its model would spend all of any budget, on every puzzle."""
    return max(16, min(1000, num_train_steps // 8))


@konfig.ref_fn
def heads(*key_heads: int | None) -> int:
    """Three, unless an override asks for a number of key heads that fits only two."""
    return 2 if 2 in key_heads else 3


def get_config() -> konfig.ConfigDict:
    cfg = sudoku_denoising.get_config()
    cfg.workdir = "runs/sudoku"
    if editions.recorded() == 1:
        return cfg
    cfg.edition = 2
    cfg.num_train_steps = 8000
    cfg.log_metrics_every = 100
    cfg.checkpointer.save_interval_steps = 2000
    cfg.optimizer["1"].weight_decay = 0.01  # Muon's.
    # A layer's output scale shrinks as the doubt learns. With Adam's own steps it can cross zero,
    # which turns every logit round, so its steps are in proportion to its size.
    cfg.optimizer["2"] = optax.masked(
        optax.scale_by_param_block_rms(), kd.optim.select("skip_scale")
    )

    backbone = cfg.model.backbone
    backbone.recurrence = model.Recurrence(rounds=2)
    backbone.axes_by_head = True  # One head each for the row, the column and the box.
    backbone.config.update(attention_types="GG", num_kv_heads=0, head_dim=16)
    # Without these norms a head can count a digit's places in a unit, and learns to much sooner.
    backbone.config.update(use_value_norm=False, use_query_key_norm=False, query_scale=0.1)
    backbone.config.num_global_kv_heads = 0  # As the local layers. None cannot be referred to.
    key_heads = map(backbone.config.get_oneway_ref, ("num_kv_heads", "num_global_kv_heads"))
    backbone.config.num_heads = heads(*key_heads)

    cfg.model.objective = model.Rollout(
        noise=model.MaskingNoise(),
        search=model.Search(reveal=0.98, aim=1.0, trust=1.0),
        guess_rate=1.0,
        teacher_forcing=0.5,
        warm_up=300,
        max_steps=28,
        max_dead_steps=12,
        doubt_weight=0.1,  # More would drown the canvas's gradient in noise.
        near_miss_rate=0.6,
        partial_start_rate=0.0,
        max_clean=0.3,
        skew=2.0,
        self_conditioning=0.0,
        encoder_weight=0.0,
    )
    cfg.train_losses["doubt"] = kd.losses.Value(values="preds.doubt")

    search = model.Search(
        steps=search_budget(cfg.ref.num_train_steps),
        width=16,  # It soon starts again, which gets past a deduction that was sure and wrong.
        sure=0.998,
        trust=1.0,
        jitter=0.3,
        aim=1.0,
        reveal=0.999,
        caution=2.0,
        inherit=1.0,
        keep_best=True,
    )
    first = evaluation.Evaluator(sampler=search, scorer=evaluation.SudokuScorer(), optional=True)
    cfg.evals = {"search": first, **cfg.evals}
    return cfg
