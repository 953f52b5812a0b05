"""The method of `sudoku`, told nothing about Sudoku: no layout, fixed clues or list of digits.

    python train.py --cfg=configs/sudoku_plain.py          # 15 to 25 minutes on one CPU core.
    python train.py --cfg=configs/sudoku_plain.py:large    # For an hour on one GPU. It has not run.

The model must learn to copy the clues, and which cells constrain each other. It solves about 80%
of Sudoku-Extreme (docs/results.md). configs/sudoku.py explains the fields that the two share.
"""

from kauldron import konfig

from diffcanvas.configs import is_quick

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import evaluation, model, training
    from diffcanvas.data import sudoku


def get_config(argument: str = "") -> konfig.ConfigDict:
    quick = is_quick(argument, "large")
    cfg = training.Trainer(
        seed=0,
        workdir="runs/sudoku_plain_quick" if quick else "runs/sudoku_plain",
        num_train_steps=200 if quick else 16_000,
        log_metrics_every=200,
    )
    cfg.aux = {"data": None, "learning_rate": 1e-2}

    data: dict = {
        "default_data": sudoku.Generated(count=400 if quick else 8000, easy_share=0.3),
        "tokenizer": "cells",
        "prompt_template": "{text}",
        "prompt_len": 82,
        "num_canvases": 1,
        "canvas_size": 81,
    }
    cfg.train_ds = sudoku.make_sudoku_ds(
        bagz_path=cfg.ref.aux.data, training=True, batch_size=8, augment=True, **data
    )
    cfg.eval_ds = sudoku.make_sudoku_ds(
        bagz_path=cfg.ref.train_ds.bagz_path, training=False, batch_size=16, **data
    )

    backbone = model.Gemma(
        config=model.GemmaConfig(
            num_embed=96,
            embed_dim=64,
            hidden_dim=128,
            num_heads=4,
            head_dim=16,
            attention_types="GG",
            use_post_attn_norm=False,
            use_post_ffw_norm=False,
            use_value_norm=False,
            use_query_key_norm=False,
            query_scale=0.1,
        ),
        positions=model.LearnedPositions(context=82, canvas_size=81),
        recurrence=model.Recurrence(rounds=2),
        self_conditioning=False,
    )
    objective = model.Rollout(
        noise=model.MaskingNoise(),
        max_clean=0.7,
        skew=2.0,
        search=model.Search(reveal=0.98, aim=1.0),
        teacher_forcing=0.5,
        warm_up=1500,
        near_miss_rate=0.6,
        max_steps=14,  # Short episodes show more puzzles, from which it learns the structure.
        max_dead_steps=12,
        doubt_weight=0.05,
        encoder_weight=0.0,
    )
    cfg.model = training.DiffusionModel(backbone=backbone, objective=objective)
    cfg.train_losses = {
        name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "encoder", "doubt")
    }

    # Adam trains the position tables. At the full rate, every head would settle on copying the clue
    # before any had found a neighbour.
    peak, steps = cfg.ref.aux.learning_rate, cfg.ref.num_train_steps
    cfg.schedules = {
        "learning_rate": training.trapezoid(peak=peak, steps=steps),
        "adam_learning_rate": training.trapezoid(peak=peak * 0.25, steps=steps),
    }
    cfg.optimizer = training.chain(
        clip=optax.clip_by_global_norm(max_norm=1.0),
        muon=training.muon(
            rate=cfg.ref.schedules["learning_rate"],
            backbone=cfg.ref.model.backbone,
            beta=0.9,
            weight_decay=0.01,
            adam_learning_rate=cfg.ref.schedules["adam_learning_rate"],
        ),
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=4000, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    samplers = {
        "search": model.Search(
            steps=32 if quick else 4000,
            width=128,
            sure=0.9,  # This model's doubt is never near zero.
            reveal=0.97,
            caution=3.0,
            aim=0.55,
        ),
        "margin": model.Margin(steps=64, sure=0.9999),
    }
    cfg.evals = {
        name: evaluation.Evaluator(sampler=sampler, scorer=evaluation.SudokuScorer())
        for name, sampler in samplers.items()
    }
    return enlarged(cfg) if argument == "large" else cfg


def enlarged(cfg: konfig.ConfigDict) -> konfig.ConfigDict:
    """Five times the weights, and 160 times the examples."""
    cfg.workdir = "runs/sudoku_plain_large"
    cfg.num_train_steps = 80_000
    cfg.aux.learning_rate = 3e-3
    cfg.train_ds.default_data.update(count=40_000, climb=30)
    cfg.train_ds.batch_size = cfg.eval_ds.batch_size = 256
    cfg.model.backbone.config.update(
        embed_dim=128, hidden_dim=384, num_heads=4, head_dim=32, attention_types="GGGG"
    )
    cfg.checkpointer.save_interval_steps = 20_000
    return cfg
