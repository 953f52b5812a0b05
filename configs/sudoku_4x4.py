"""The small Gemma on 4×4 Sudoku, where any grid that keeps the rules and the clues is right.

About a minute on two CPU cores.

python train.py --cfg=configs/sudoku_4x4.py
"""

from kauldron import konfig

from diffcanvas.configs import sudoku_denoising as nine

with konfig.imports():
    from diffcanvas import evaluation, model
    from diffcanvas.data import sudoku


def get_config() -> konfig.ConfigDict:
    cfg = nine.get_config()
    cfg.workdir, cfg.num_train_steps = "runs/sudoku_4x4", 600
    for ds in (cfg.train_ds, cfg.eval_ds):
        ds.task, ds.default_data = sudoku.Sudoku4x4(), sudoku.Generated4x4(count=8000)
        ds.prompt_len, ds.canvas_size = 17, 16
    # There are so few puzzles that the symmetries of a training set would cover any test set.
    cfg.train_ds.augment = False
    cfg.model.backbone.layout = sudoku.layout(4)
    cfg.evals = {
        name: evaluation.Evaluator(
            sampler=model.Margin(steps=steps, sure=0.9999), scorer=evaluation.SudokuScorer()
        )
        for name, steps in {"margin": 16, "margin_steps2": 2}.items()
    }
    return cfg
