"""The small Gemma on Countdown with three and four numbers, by diffusion and autoregressively.

    python train.py --cfg=configs/countdown.py    # 15 to 30 minutes on one CPU core.

The denoiser and the causal encoder are one network. Each is trained on the same examples by its own
loss, and each answers in the closing table. A search that checks its own answers solves over 90%
of problems with three numbers, and about half with four (docs/results.md).
"""

from kauldron import konfig

from diffcanvas.configs import is_quick

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import data, evaluation, model, training
    from diffcanvas.data import countdown

PROMPT_LEN = 10  # A BOS, four numbers, the target and their commas.
CANVAS_SIZE = 21  # Three steps, in which two results may take two tokens each.


def get_config(argument: str = "") -> konfig.ConfigDict:
    quick = is_quick(argument)
    cfg = training.Trainer(
        seed=0,
        workdir="runs/countdown_quick" if quick else "runs/countdown",
        num_train_steps=200 if quick else 16_000,
        log_metrics_every=200,
    )
    cfg.aux = {"data": None, "learning_rate": 1e-2}

    shared: dict = {
        "default_data": countdown.Generated(count=2000 if quick else 512_000, sizes=(3, 3, 4)),
        "task": countdown.Countdown(),
        "tokenizer": "numbers",
        "prompt_len": PROMPT_LEN,
        "num_canvases": 1,
        "canvas_size": CANVAS_SIZE,
        "batch_size": 32,
    }
    cfg.train_ds = data.CanvasDataset(bagz_path=cfg.ref.aux.data, training=True, **shared)
    cfg.eval_ds = data.CanvasDataset(bagz_path=cfg.ref.train_ds.bagz_path, training=False, **shared)

    cfg.model = training.DiffusionModel(
        backbone=model.Gemma(
            config=model.GemmaConfig(
                num_embed=296,
                embed_dim=96,  # At 64 it learns arithmetic far more slowly.
                hidden_dim=192,
                num_heads=4,
                head_dim=24,
                num_kv_heads=4,
                attention_types="GGG",
                use_post_attn_norm=False,
                use_post_ffw_norm=False,
            ),
            positions=model.LearnedPositions(
                context=PROMPT_LEN + CANVAS_SIZE, canvas_size=CANVAS_SIZE
            ),
            self_conditioning=False,
        ),
        objective=model.Denoising(
            noise=model.MaskingNoise(),
            self_conditioning=0.0,
            encoder_weight=2.0,
            score_prompt=False,  # Its numbers are random.
            max_clean=0.8,
            skew=1.5,
            # A prompt gives away the last result. Without it, the model must work that out.
            prompt_dropout=0.3,
            # Arithmetic gives away an operand. With another in its place, only the prompt does.
            renaming=0.1,
        ),
    )
    # Each number's embedding starts as Fourier features of its value.
    cfg.init_transform = training.NumberFeatures(tokenizer=cfg.ref.train_ds.tokenizer)
    cfg.train_losses = {
        name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "encoder")
    }

    # Adam trains the embeddings. At the full rate, it would soon wear their features away.
    peak, steps = cfg.ref.aux.learning_rate, cfg.ref.num_train_steps
    cfg.schedules = {
        "learning_rate": training.trapezoid(peak=peak, steps=steps),
        "adam_learning_rate": training.trapezoid(peak=peak * 0.2, steps=steps),
    }
    cfg.optimizer = training.chain(
        clip=optax.clip_by_global_norm(max_norm=1.0),
        muon=training.muon(
            rate=cfg.ref.schedules["learning_rate"],
            backbone=cfg.ref.model.backbone,
            beta=0.9,
            weight_decay=0.01,
            adam_learning_rate=cfg.ref.schedules["adam_learning_rate"],
        ),
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=4000, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    def evaluator(sampler: model.Sampler | model.Autoregressive, samples: int = 1) -> object:
        scorer = evaluation.CountdownScorer()
        return evaluation.Evaluator(sampler=sampler, scorer=scorer, samples=samples)

    cfg.evals = {
        # Tries answers in order of likelihood, until the model would rewrite each token of one.
        "search": evaluator(model.CheckedSearch(steps=32 if quick else 1024, hides_prompt=True)),
        "diffusion": evaluator(model.Margin(steps=CANVAS_SIZE, sure=0.99)),
        "autoregressive": evaluator(model.Autoregressive()),
        "diffusion_sampled": evaluator(
            model.Margin(steps=CANVAS_SIZE, sure=0.99, temperature=1.0), samples=8
        ),
    }
    return cfg
