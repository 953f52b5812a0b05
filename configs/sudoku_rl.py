"""4×4 Sudoku, learnt from 100 solved puzzles and a checker. The model is told no layout.

    python train.py --cfg=configs/sudoku_rl.py    # Under 13 minutes on two CPU cores.

It solves about half of its held-out puzzles after the supervised steps, and 98 to 100% after
reinforcement learning. docs/rl.md explains the method.
"""

from kauldron import konfig

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import evaluation, model, training
    from diffcanvas.data import sudoku


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer(
        seed=0, workdir="runs/sudoku_rl", num_train_steps=1200, log_metrics_every=50
    )
    cfg.validation_examples = 0
    cfg.aux = {"reward": "checker", "learning_rate": 3e-3}

    data: dict = {
        "bagz_path": None,
        "task": sudoku.Sudoku4x4(),
        "tokenizer": "cells",
        "prompt_template": "{text}",
        "prompt_len": 17,
        "num_canvases": 1,
        "canvas_size": 16,
    }
    # The usual test puzzles have 8 clues. No training puzzle has, so none of them is trained on.
    unsolved = sudoku.Generated4x4(count=40_000, clues=(7, 9, 10, 11, 12))
    cfg.train_ds = sudoku.make_sudoku_ds(
        default_data=unsolved, training=True, batch_size=16, augment=False, **data
    )
    cfg.eval_ds = sudoku.make_sudoku_ds(
        default_data=sudoku.Generated4x4(count=8000), training=False, batch_size=64, **data
    )

    cfg.model = training.DiffusionModel(
        backbone=model.Gemma(
            config=model.GemmaConfig(
                num_embed=96,
                embed_dim=48,
                hidden_dim=96,
                num_heads=4,
                head_dim=12,
                attention_types="GG",
                use_post_attn_norm=False,
                use_post_ffw_norm=False,
                use_value_norm=False,
                use_query_key_norm=False,
                query_scale=0.1,
            ),
            positions=model.LearnedPositions(context=17, canvas_size=16),
            self_conditioning=False,
        ),
        objective=model.Denoising(
            noise=model.MaskingNoise(), self_conditioning=0.0, encoder_weight=0.0
        ),
    )
    cfg.reinforcement = training.Reinforcement(
        sampler=model.Margin(steps=16, sure=0.95),
        reward=cfg.ref.aux.reward,
        entropy_floor=0.1,  # Without it, the model soon gives the same wrong grid every time.
        demonstrations=100,
        start=200,  # Until then it solves too few puzzles for a reward to teach it.
        slots=128,
    )
    # The trainer adds the loss `policy`.
    cfg.train_losses = {"canvas": kd.losses.Value(values="preds.canvas")}

    cfg.schedules = {
        "learning_rate": training.trapezoid(
            peak=cfg.ref.aux.learning_rate, steps=cfg.ref.num_train_steps, decay=0.8
        )
    }
    cfg.optimizer = training.chain(
        clip=optax.clip_by_global_norm(max_norm=1.0),
        muon=training.muon(
            rate=cfg.ref.schedules["learning_rate"],
            backbone=cfg.ref.model.backbone,
            beta=0.9,
            weight_decay=0.5,  # It wears away mistakes that the model is too sure of to explore.
        ),
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=500, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    cfg.evals = {
        "margin": evaluation.Evaluator(
            sampler=model.Margin(steps=16, sure=0.99), scorer=evaluation.SudokuScorer()
        )
    }
    return cfg
