"""The network of `sudoku`, told nothing about Sudoku: no layout, pinned clues or answer alphabet.

It must learn to copy the clues, and which cells constrain each other. docs/results.md has its time
and scores.

python train.py --cfg=configs/sudoku_plain.py
"""

from kauldron import konfig

from diffcanvas.common import editions
from diffcanvas.configs import sudoku as with_layout

with konfig.imports():
    from diffcanvas import model, training


def get_config() -> konfig.ConfigDict:
    with editions.as_recorded(None):
        cfg = with_layout.get_config()
    cfg.edition = 1  # Of this config.
    cfg.workdir = "runs/sudoku_plain"
    cfg.num_train_steps = 16_000
    cfg.log_metrics_every = 200
    cfg.checkpointer.save_interval_steps = 4000
    cfg.train_ds.batch_size = 8

    backbone = cfg.model.backbone
    backbone.layout, backbone.axes_by_head = None, False
    backbone.positions = model.LearnedPositions(context=82, canvas_size=81)
    backbone.config.num_heads = 4
    # Shorter episodes show more puzzles, which finding the structure takes.
    cfg.model.objective.update(max_steps=14, max_clean=0.7, doubt_weight=0.05, warm_up=1500)

    # At the full rate, every head settles on copying the clue before any has found a neighbour.
    cfg.schedules["adam_learning_rate"] = training.trapezoid(
        cfg.ref.aux.learning_rate * 0.25, steps=cfg.ref.num_train_steps
    )
    cfg.optimizer["1"].adam_learning_rate = cfg.ref.schedules["adam_learning_rate"]
    del cfg.optimizer["2"]  # At this rate, the layers' scales stay far from zero by themselves.
    # Its doubt is never as low. Summed along a path, it would keep the search near the root.
    cfg.evals["search"].sampler.update(steps=256, sure=0.9, reveal=0.99, inherit=0.0)
    for name in ("margin_steps16", "margin_steps4"):
        del cfg.evals[name]
    return cfg
