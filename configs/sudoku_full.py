"""Google's full fine-tune of DiffusionGemma 26B on Sudoku, for eight GPUs or a TPU slice.

python train.py --cfg=configs/sudoku_full.py --cfg.aux.data=DIR
"""

from kauldron import konfig

from diffcanvas.configs import sudoku_lora

with konfig.imports():
    import optax


def get_config() -> konfig.ConfigDict:
    cfg = sudoku_lora.get_config()
    cfg.workdir = "runs/sudoku_full"
    cfg.model.lora = None
    cfg.schedules.learning_rate.warm_up = 1000
    cfg.optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adafactor(cfg.ref.schedules["learning_rate"])
    )
    cfg.checkpointer.max_to_keep = 2  # Each is 100 GB.
    return cfg
