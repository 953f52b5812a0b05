"""A recurrent denoiser built for Sudoku, with a sampler that guesses and backs up.

About 10 minutes on two CPU cores; docs/results.md has its scores.

python train.py --cfg=configs/sudoku_lattice.py
"""

from kauldron import konfig

from diffcanvas.configs import sudoku_denoising as small_gemma

with konfig.imports():
    from kauldron import kd

    from diffcanvas import evaluation, model, training
    from diffcanvas.data import sudoku


def get_config() -> konfig.ConfigDict:
    cfg = small_gemma.get_config()
    cfg.workdir = "runs/sudoku_lattice"
    cfg.num_train_steps = 16_000
    cfg.log_metrics_every = 200
    cfg.checkpointer.save_interval_steps = 4000
    cfg.aux.learning_rate = 4e-3

    hard = sudoku.Generated(count=2000, easy_share=0.0, climb=60)
    cfg.train_ds.default_data = cfg.eval_ds.default_data = hard

    cfg.model = training.DiffusionModel(
        backbone=model.Lattice(layout=sudoku.layout(), vocab_size=96), objective=model.Rollout()
    )
    cfg.optimizer["1"].weight_decay = 0.03  # Muon's. It shortens the longest searches.
    cfg.train_losses = {
        name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "doubt")
    }
    samplers = {
        "search": model.Search(steps=4096),
        "search_verifier_assisted": model.Search(
            steps=4096, verifier=evaluation.SudokuRules(sudoku.layout())
        ),
    }
    cfg.evals = {
        name: evaluation.Evaluator(sampler=sampler, scorer=evaluation.SudokuScorer())
        for name, sampler in samplers.items()
    }
    return cfg
