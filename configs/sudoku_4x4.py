"""A small Gemma on 4×4 Sudoku, where any grid that keeps the rules and the clues is right.

    python train.py --cfg=configs/sudoku_4x4.py    # About a minute on two CPU cores.

It solves all of its held-out puzzles (docs/results.md).
"""

from kauldron import konfig

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import evaluation, model, training
    from diffcanvas.data import sudoku


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer(
        seed=0, workdir="runs/sudoku_4x4", num_train_steps=600, log_metrics_every=50
    )
    cfg.aux = {"data": None, "learning_rate": 1e-2}

    # There are so few puzzles that the symmetries of a training set would cover any test set.
    data: dict = {
        "task": sudoku.Sudoku4x4(),
        "default_data": sudoku.Generated4x4(count=8000),
        "tokenizer": "cells",
        "prompt_template": "{text}",
        "prompt_len": 17,
        "num_canvases": 1,
        "canvas_size": 16,
    }
    cfg.train_ds = sudoku.make_sudoku_ds(
        bagz_path=cfg.ref.aux.data, training=True, batch_size=16, augment=False, **data
    )
    cfg.eval_ds = sudoku.make_sudoku_ds(
        bagz_path=cfg.ref.train_ds.bagz_path, training=False, batch_size=16, **data
    )

    cfg.model = training.DiffusionModel(
        backbone=model.Gemma(
            config=model.GemmaConfig(
                num_embed=96,
                embed_dim=64,
                hidden_dim=128,
                num_heads=2,
                head_dim=32,
                num_kv_heads=1,
                attention_types="G" * 6,  # Two layers each for rows, columns and boxes.
                use_post_attn_norm=False,
                use_post_ffw_norm=False,
            ),
            layout=sudoku.layout(4),
            self_conditioning=False,
        ),
        objective=model.Denoising(
            noise=model.MaskingNoise(),
            self_conditioning=0.0,
            encoder_weight=0.0,
            max_clean=0.7,
            skew=2.0,
        ),
    )
    cfg.train_losses = {
        name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "encoder")
    }

    cfg.schedules = {
        "learning_rate": training.trapezoid(
            peak=cfg.ref.aux.learning_rate, steps=cfg.ref.num_train_steps
        )
    }
    cfg.optimizer = training.chain(
        clip=optax.clip_by_global_norm(max_norm=1.0),
        muon=training.muon(
            rate=cfg.ref.schedules["learning_rate"], backbone=cfg.ref.model.backbone, beta=0.9
        ),
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=1000, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    samplers = {
        "margin": model.Margin(steps=16, sure=0.9999),
        "margin_steps2": model.Margin(steps=2, sure=0.9999),
    }
    cfg.evals = {
        name: evaluation.Evaluator(sampler=sampler, scorer=evaluation.SudokuScorer())
        for name, sampler in samplers.items()
    }
    return cfg
