"""The main recipe: a small Gemma learns Sudoku from scratch, and solves it by searching.

    python train.py --cfg=configs/sudoku.py          # 5 to 10 minutes on two CPU cores.
    python train.py --cfg=configs/sudoku.py:quick    # A trial of about a minute.
    python train.py --cfg=configs/sudoku.py:large    # Sized for an hour on one GPU. It has not run.

The prompt is a puzzle, and the model fills a canvas of 81 masked cells with its solution. The
`search` evaluator solves 99% of Sudoku-Extreme, a public set of hard puzzles (docs/results.md).
"""

from kauldron import konfig

from diffcanvas.configs import is_quick

# Inside this block, calling a name does not run it. It makes a part of the config, whose arguments
# flags can override, as in --cfg.optimizer.muon.beta=0.95.
with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import evaluation, model, training
    from diffcanvas.data import sudoku


def get_config(argument: str = "") -> konfig.ConfigDict:
    quick = is_quick(argument, "large")
    cfg = training.Trainer(
        seed=0,
        workdir="runs/sudoku_quick" if quick else "runs/sudoku",
        num_train_steps=200 if quick else 8000,
        log_metrics_every=100,
    )
    # `cfg.ref.X` below is a reference, so it follows an override of X.
    cfg.aux = {"data": None, "learning_rate": 1e-2}

    # Data. Without `aux.data`, puzzles are generated, and a tenth are held out. Each has one
    # solution. 15% are easy, with up to 50 clues. The others are minimal, so every clue is needed,
    # and ten steps of hill climbing make them need more guesses.
    data: dict = {
        "default_data": sudoku.Generated(count=400 if quick else 4000, easy_share=0.15, climb=10),
        "tokenizer": "cells",  # One token for each cell.
        "prompt_template": "{text}",
        "prompt_len": 82,  # A BOS and the 81 cells, with 0 for a blank.
        "num_canvases": 1,
        "canvas_size": 81,
        "batch_size": 16,
    }
    cfg.train_ds = sudoku.make_sudoku_ds(
        bagz_path=cfg.ref.aux.data,
        training=True,
        augment=True,  # Applies random symmetries. These never produce a held-out puzzle.
        **data,
    )
    cfg.eval_ds = sudoku.make_sudoku_ds(
        bagz_path=cfg.ref.train_ds.bagz_path, training=False, **data
    )

    # The network has two layers and 82,000 weights.
    backbone = model.Gemma(
        config=model.GemmaConfig(
            num_embed=96,  # The vocabulary.
            embed_dim=64,
            hidden_dim=128,
            num_heads=3,
            head_dim=16,
            attention_types="GG",  # One letter for each layer. G is global attention.
            use_post_attn_norm=False,
            use_post_ffw_norm=False,
            # Without these two norms, a head can count the cells where a digit could go.
            use_value_norm=False,
            use_query_key_norm=False,
            query_scale=0.1,
        ),
        # The model is told which cells share a row, column or box, and the clues stay fixed.
        layout=sudoku.layout(),
        axes_by_head=True,  # One head attends along the row, one the column and one the box.
        # A forward pass loops twice through the layers, and hands its hidden state to the next
        # pass. It also gives a "doubt": the probability that the grid has a wrong digit.
        recurrence=model.Recurrence(rounds=2),
        self_conditioning=False,  # A pass is not given the last pass's predictions.
    )
    # Training simulates solving. Each element of the batch keeps its puzzle for several optimizer
    # steps. After each step the model fills in more cells, sometimes wrongly.
    objective = model.Rollout(
        noise=model.MaskingNoise(),
        # A puzzle starts with max_clean * u**skew of its blanks filled in, for u ~ U(0, 1).
        max_clean=0.1,
        skew=2.0,
        # A step fills every cell whose top digit is over 98% likely, or else guesses the surest.
        search=model.Search(reveal=0.98, aim=1.0),
        teacher_forcing=0.5,  # Half of the guesses take the true digit.
        warm_up=300,  # In the first 300 steps, every guess takes the true digit.
        near_miss_rate=0.6,  # 60% of solved grids are given a wrong digit, to train the doubt.
        max_steps=40,  # A puzzle is replaced after 40 steps,
        max_dead_steps=20,  # or 20 steps after a wrong guess.
        doubt_weight=0.1,  # At a higher weight, the doubt's noisy gradient swamps the digits'.
        encoder_weight=0.0,  # The weight of an optional next-token loss, named `encoder`.
    )
    cfg.model = training.DiffusionModel(backbone=backbone, objective=objective)
    cfg.train_losses = {
        "canvas": kd.losses.Value(values="preds.canvas"),  # Cross-entropy of the solution's digits.
        "encoder": kd.losses.Value(values="preds.encoder"),  # 0, unless `encoder_weight` is set.
        "doubt": kd.losses.Value(values="preds.doubt"),  # Binary cross-entropy of the doubt.
    }

    cfg.schedules = {
        "learning_rate": training.trapezoid(
            peak=cfg.ref.aux.learning_rate, steps=cfg.ref.num_train_steps
        )
    }
    cfg.optimizer = training.chain(
        clip=optax.clip_by_global_norm(max_norm=1.0),
        muon=training.muon(
            rate=cfg.ref.schedules["learning_rate"],
            backbone=cfg.ref.model.backbone,
            beta=0.9,
            weight_decay=0.01,
        ),
        # `skip_scale` multiplies a layer's output, and shrinks in training. If it crossed zero,
        # every logit would change sign. So its updates are made proportional to its size.
        relative_scale=optax.masked(
            inner=optax.scale_by_param_block_rms(), mask=kd.optim.select("skip_scale")
        ),
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=2000, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    # Scoring. Each evaluator answers every held-out puzzle after the last step, and is one row of
    # the closing table. An answer is right if the whole grid obeys the rules and keeps the clues.
    # No sampler sees the solution or checks the rules. `steps` is its most forward passes.
    samplers = {
        # Fills the cells that the model is sure of, guesses, and backtracks when it doubts.
        "search": model.Search(
            steps=32 if quick else 4000,
            width=128,  # It keeps 128 open grids, and restarts when it needs one that it dropped.
            sure=0.98,  # It stops at a full grid whose doubt is below 1 - sure.
            reveal=0.99,  # It fills every cell whose top digit is this likely.
            caution=3.0,  # A restart adds U(0, caution) to the log-odds of that threshold.
            aim=0.55,  # It guesses at the cell whose top probability is nearest to this.
        ),
        # Baselines with no backtracking. They fill first the cells whose top digit leads by most.
        "margin": model.Margin(steps=64, sure=0.9999),
        "margin_steps16": model.Margin(steps=16, sure=0.9999),
        "margin_steps4": model.Margin(steps=4, sure=0.9999),
    }
    cfg.evals = {
        name: evaluation.Evaluator(sampler=sampler, scorer=evaluation.SudokuScorer())
        for name, sampler in samplers.items()
    }
    return enlarged(cfg) if argument == "large" else cfg


def enlarged(cfg: konfig.ConfigDict) -> konfig.ConfigDict:
    """Twelve times the weights, and 160 times the examples."""
    cfg.workdir = "runs/sudoku_large"
    cfg.num_train_steps = 80_000
    cfg.aux.learning_rate = 3e-3
    cfg.train_ds.default_data.update(count=40_000, climb=30)
    cfg.train_ds.batch_size = cfg.eval_ds.batch_size = 256
    cfg.model.backbone.config.update(
        embed_dim=128, hidden_dim=384, num_heads=6, head_dim=32, attention_types="GGGG"
    )
    cfg.checkpointer.save_interval_steps = 20_000
    return cfg
