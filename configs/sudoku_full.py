"""Google's full fine-tune of DiffusionGemma 26B on Sudoku, for eight GPUs or a TPU slice.

    python train.py --cfg=configs/sudoku_full.py --cfg.aux.data=DIR

It has been compiled, but not run on the real weights. docs/scaling.md has the memory that it needs.
"""

from kauldron import konfig

from diffcanvas.training.cfg.by_family import ByFamily

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import evaluation, model, training
    from diffcanvas.data import sudoku

SYSTEM_PROMPT = (
    "Solve this Sudoku, in which 0 marks an empty cell. Reply with the solved grid alone, as "
    "digits separated by spaces."
)


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer(
        seed=0, workdir="runs/sudoku_full", num_train_steps=2000, log_metrics_every=10
    )
    cfg.aux = {
        "data": None,
        "checkpoint": "google/diffusiongemma-26B-A4B-it",
        "system_prompt": SYSTEM_PROMPT,
        "learning_rate": 1.5e-4,
    }
    cfg.aux.tokenizer = cfg.ref.aux.checkpoint
    family = ByFamily(cfg.ref.aux.checkpoint)  # LLaDA, Dream, SDAR and LLaDA2 have their own parts.

    data: dict = {
        "default_data": sudoku.Generated(count=2000, easy_share=0.9),
        "tokenizer": cfg.ref.aux.tokenizer,
        "prompt_template": None,  # The checkpoint's own chat template.
        "system_prompt": cfg.ref.aux.system_prompt,
        "prompt_len": 256,
        "num_canvases": 256 // family.canvas_size(otherwise=256),
        "canvas_size": family.canvas_size(otherwise=256),
    }
    cfg.train_ds = sudoku.make_sudoku_ds(
        bagz_path=cfg.ref.aux.data, training=True, batch_size=8, augment=True, **data
    )
    cfg.eval_ds = sudoku.make_sudoku_ds(
        bagz_path=cfg.ref.train_ds.bagz_path, training=False, batch_size=8, **data
    )

    ds, config = cfg.ref.train_ds, model.pretrained_config(cfg.ref.aux.checkpoint)
    gemma = model.Gemma(config=config, dtype="bfloat16", remat=True)
    denoising = model.Denoising(
        noise=model.UniformNoise(), self_conditioning=0.5, encoder_weight=1.0
    )
    cfg.model = training.DiffusionModel(
        backbone=family.backbone(ds, dtype="bfloat16", remat=True, otherwise=gemma),
        objective=family.objective(ds, otherwise=denoising),
        pretrained=model.Pretrained(cfg.ref.aux.checkpoint),
        lora=None,
    )
    losses = {name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "encoder")}
    cfg.train_losses = family.choose({"canvas": losses["canvas"]}, otherwise=losses)

    cfg.schedules = {
        "learning_rate": training.cosine(
            peak=cfg.ref.aux.learning_rate, steps=cfg.ref.num_train_steps, warm_up=1000
        )
    }
    # This is not `optax.adafactor`, which also scales each step by the weight's size, about 1/50.
    cfg.optimizer = training.chain(
        clip=optax.clip_by_global_norm(max_norm=1.0),
        adafactor=optax.scale_by_factored_rms(),
        decay=optax.add_decayed_weights(weight_decay=1e-4),
        rate=optax.scale_by_learning_rate(learning_rate=cfg.ref.schedules["learning_rate"]),
    )
    # Each checkpoint takes 100 GB.
    cfg.checkpointer = training.Checkpointer(save_interval_steps=1000, max_to_keep=2)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    # Each of the `data` rows samples from its own copy of the weights, split along `model`.
    cfg.mesh = model.Mesh(
        data=1, embed="data", heads="model", hidden="model", experts="model", vocab="model"
    )

    samplers = {
        f"sample_ar_steps{steps}{suffix}": model.DDIM(steps=steps, stop_entropy=stop_entropy)
        for steps in (32, 64, 96)
        for suffix, stop_entropy in (("", None), ("_early_stopping", 0.05))
    } | {"entropy_bound": model.EntropyBound()}
    evals = {
        name: evaluation.Evaluator(sampler=sampler, scorer=evaluation.SudokuScorer())
        for name, sampler in samplers.items()
    }
    cfg.evals = family.evals(evaluation.SudokuScorer(), otherwise=evals)
    return cfg
