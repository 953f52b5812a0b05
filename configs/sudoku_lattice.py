"""A recurrent denoiser that is built for Sudoku, with a sampler that guesses and backtracks.

    python train.py --cfg=configs/sudoku_lattice.py    # About 10 minutes on two CPU cores.

It solves every puzzle of four public sets, the hardest included (docs/results.md).
"""

from kauldron import konfig

from diffcanvas.configs import is_quick

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import evaluation, model, training
    from diffcanvas.data import sudoku


def get_config(argument: str = "") -> konfig.ConfigDict:
    quick = is_quick(argument)
    cfg = training.Trainer(
        seed=0,
        workdir="runs/sudoku_lattice_quick" if quick else "runs/sudoku_lattice",
        num_train_steps=200 if quick else 16_000,
        log_metrics_every=200,
    )
    cfg.aux = {"data": None, "learning_rate": 4e-3}

    # Hill climbing makes each generated puzzle harder.
    data: dict = {
        "default_data": sudoku.Generated(count=100 if quick else 2000, easy_share=0.0, climb=60),
        "tokenizer": "cells",
        "prompt_template": "{text}",
        "prompt_len": 82,
        "num_canvases": 1,
        "canvas_size": 81,
    }
    cfg.train_ds = sudoku.make_sudoku_ds(
        bagz_path=cfg.ref.aux.data, training=True, batch_size=16, augment=True, **data
    )
    cfg.eval_ds = sudoku.make_sudoku_ds(
        bagz_path=cfg.ref.train_ds.bagz_path, training=False, batch_size=16, **data
    )

    cfg.model = training.DiffusionModel(
        backbone=model.Lattice(layout=sudoku.layout(), vocab_size=96), objective=model.Rollout()
    )
    cfg.train_losses = {
        name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "doubt")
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
            weight_decay=0.03,  # It shortens the longest searches.
        ),
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=4000, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    budget = 32 if quick else 4096
    samplers = {
        "search": model.Search(steps=budget),
        "search_verifier_assisted": model.Search(
            steps=budget, verifier=evaluation.SudokuRules(sudoku.layout())
        ),
    }
    cfg.evals = {
        name: evaluation.Evaluator(sampler=sampler, scorer=evaluation.SudokuScorer())
        for name, sampler in samplers.items()
    }
    return cfg
