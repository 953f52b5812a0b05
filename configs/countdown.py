"""The small Gemma on Countdown with three and four numbers, by diffusion and autoregressively.

The denoiser and the causal encoder are one network. Each is trained on the same examples, by its
own loss, and each answers in the closing table. docs/results.md has its time and scores.

python train.py --cfg=configs/countdown.py
"""

from kauldron import konfig

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import data, evaluation, model, training
    from diffcanvas.data import countdown

PROMPT_LEN = 10  # A BOS, four numbers, the target and their commas.
CANVAS_SIZE = 21  # Three steps, in which two results may take two tokens each.


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer(
        seed=0, workdir="runs/countdown", num_train_steps=16_000, log_metrics_every=200
    )
    cfg.aux = {"data": "", "learning_rate": 1e-2}

    shared = {
        "bagz_path": cfg.ref.aux.data,
        "default_data": countdown.Generated(count=512_000, sizes=(3, 3, 4)),
        "task": countdown.Countdown(),
        "tokenizer": "numbers",
        "prompt_len": PROMPT_LEN,
        "num_canvases": 1,
        "canvas_size": CANVAS_SIZE,
        "batch_size": 32,
    }
    cfg.train_ds = data.CanvasDataset(training=True, **shared)
    # One way only: an override of the evaluation's data must not change the training's.
    shared["bagz_path"] = cfg.train_ds.get_oneway_ref("bagz_path")
    cfg.eval_ds = data.CanvasDataset(training=False, **shared)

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
        ),
    )
    cfg.init_transform = training.NumberFeatures(tokenizer=cfg.ref.train_ds.tokenizer)
    cfg.train_losses = {
        name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "encoder")
    }

    # Adam has the embeddings, whose features it would soon wear away at the full rate.
    cfg.schedules = {
        name: training.trapezoid(cfg.ref.aux.learning_rate * share, steps=cfg.ref.num_train_steps)
        for name, share in {"learning_rate": 1.0, "adam_learning_rate": 0.2}.items()
    }
    cfg.optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        training.muon(
            cfg.ref.schedules["learning_rate"],
            cfg.ref.model.backbone,
            adam_learning_rate=cfg.ref.schedules["adam_learning_rate"],
            beta=0.9,
            weight_decay=0.01,
        ),
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=4000, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    def evaluator(sampler: model.Sampler | model.Autoregressive, samples: int = 1) -> object:
        scorer = evaluation.CountdownScorer()
        return evaluation.Evaluator(sampler=sampler, scorer=scorer, samples=samples)

    cfg.evals = {
        "diffusion": evaluator(model.Margin(steps=CANVAS_SIZE, sure=0.99)),
        "autoregressive": evaluator(model.Autoregressive()),
        "diffusion_sampled": evaluator(
            model.Margin(steps=CANVAS_SIZE, sure=0.99, temperature=1.0), samples=8
        ),
    }
    return cfg
