"""Gemma 4 made small and given Sudoku's layout, as a plain denoiser: no state, doubt or search.

It is the baseline of `sudoku`, and that config's first edition. docs/results.md has its scores.

python train.py --cfg=configs/sudoku_denoising.py
"""

from kauldron import konfig

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import evaluation, model, training
    from diffcanvas.data import sudoku


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer(
        seed=0, workdir="runs/sudoku_denoising", num_train_steps=4500, log_metrics_every=50
    )
    cfg.aux = {"data": "", "learning_rate": 1e-2}

    data = {
        "bagz_path": cfg.ref.aux.data,
        "default_data": sudoku.Generated(count=8000, easy_share=0.3),
        "tokenizer": "cells",
        "prompt_template": "{text}",
        "prompt_len": 82,
        "num_canvases": 1,
        "canvas_size": 81,
    }
    cfg.train_ds = sudoku.make_sudoku_ds(training=True, batch_size=16, augment=True, **data)
    # One way only: an override of the evaluation's data must not change the training's.
    data["bagz_path"] = cfg.train_ds.get_oneway_ref("bagz_path")
    cfg.eval_ds = sudoku.make_sudoku_ds(training=False, batch_size=16, **data)

    cfg.model = training.DiffusionModel(
        backbone=model.Gemma(
            config=model.GemmaConfig(
                num_embed=96,
                embed_dim=64,
                hidden_dim=128,
                num_heads=2,
                head_dim=32,
                num_kv_heads=1,
                attention_types="G" * 6,  # Two layers a kind of unit; one has a higher loss.
                use_post_attn_norm=False,
                use_post_ffw_norm=False,
            ),
            layout=sudoku.layout(),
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
            cfg.ref.aux.learning_rate, steps=cfg.ref.num_train_steps
        )
    }
    cfg.optimizer = optax.chain(  # Muon learns this model faster than Adam.
        optax.clip_by_global_norm(1.0),
        training.muon(cfg.ref.schedules["learning_rate"], cfg.ref.model.backbone, beta=0.9),
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=1000, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    # At Margin's default threshold, overconfident cells cost about a point of accuracy.
    cfg.evals = {
        name: evaluation.Evaluator(
            sampler=model.Margin(steps=steps, sure=0.9999), scorer=evaluation.SudokuScorer()
        )
        for name, steps in {"margin": 64, "margin_steps16": 16, "margin_steps4": 4}.items()
    }
    return cfg
