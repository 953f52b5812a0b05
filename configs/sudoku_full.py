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
    # Not `optax.adafactor`, which also scales each step by the weight's own size: about 1/50 here.
    # The identities give its state the shape of that one's, so a run that used it can be resumed.
    adafactor = optax.chain(
        optax.scale_by_factored_rms(),
        optax.add_decayed_weights(1e-4),
        optax.scale_by_learning_rate(cfg.ref.schedules["learning_rate"]),
        optax.identity(),
        optax.identity(),
    )
    cfg.optimizer = optax.chain(optax.clip_by_global_norm(1.0), adafactor)
    cfg.checkpointer.max_to_keep = 2  # Each is 100 GB.
    return cfg
