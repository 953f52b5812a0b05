"""Block diffusion on raw text: a small byte-level model from scratch, or a decoder's checkpoint.

    diffcanvas convert FILE_OR_FOLDER --task=documents --out=DIR
    python train.py --cfg=configs/pretrain.py --cfg.aux.data=DIR [--cfg.aux.checkpoint=FOLDER_OR_ID]

On Tiny Shakespeare it takes 9 to 14 minutes on two CPU cores. It reaches 1.56 nats a character by
the encoder, and a bound of 2.07 by the denoiser. docs/pretrain.md has the settings.
"""

from typing import Any

from kauldron import konfig

from diffcanvas.configs import is_quick
from diffcanvas.training.cfg.references import choose

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import data, evaluation, model, training
    from diffcanvas.data import documents


def get_config(argument: str = "") -> konfig.ConfigDict:
    quick = is_quick(argument)
    cfg = training.Trainer(
        seed=0,
        workdir="runs/pretrain_quick" if quick else "runs/pretrain",
        num_train_steps=20 if quick else 1600,
        log_metrics_every=20,
    )
    cfg.validation_examples = 16 if quick else 64
    cfg.aux = {
        "data": None,
        "checkpoint": None,
        "epochs": None,  # If it is set, it decides the number of steps.
        "sequence_len": 128,
        "canvas_size": 16,  # From 1, which is autoregressive, to `sequence_len`.
    }
    aux = cfg.ref.aux

    def pretrained_or(pretrained: Any, from_scratch: Any) -> Any:
        return choose(aux.checkpoint, pretrained, from_scratch)

    cfg.aux.tokenizer = pretrained_or(aux.checkpoint, "bytes")

    shared = {
        "default_data": documents.Stories(),  # Generated text, for when there is no `aux.data`.
        "task": documents.Documents(),
        "tokenizer": aux.tokenizer,
        "sequence_len": aux.sequence_len,
        "canvas_size": aux.canvas_size,
        "prompt_len": 1024,
        "num_canvases": None,  # A sampler writes 256 tokens, unless it is given `max_tokens`.
    }
    cfg.train_ds = data.PackedDataset(
        bagz_path=aux.data, training=True, batch_size=pretrained_or(4, 16), **shared
    )
    cfg.eval_ds = data.PackedDataset(
        bagz_path=cfg.ref.train_ds.bagz_path, training=False, batch_size=16, **shared
    )

    small = model.GemmaConfig(
        num_embed=263,
        embed_dim=128,
        hidden_dim=384,
        num_heads=4,
        head_dim=32,
        num_kv_heads=2,
        attention_types="LLLL",
        # Training shows the window sliding, so the model can go on beyond a sequence's length.
        sliding_window_size=aux.sequence_len // 2,
        shifted=True,  # As in a next-token model, so that it can also decode as one.
        adds_mask=True,
        denoiser_weights=False,
        use_post_attn_norm=False,
        use_post_ffw_norm=False,
        use_value_norm=False,
        use_skip_scale=False,
        final_logit_softcap=None,
    )
    cfg.model = training.DiffusionModel(
        backbone=model.Gemma(
            config=pretrained_or(model.pretrained_config(aux.checkpoint), small),
            self_conditioning=False,
            dtype=pretrained_or("auto", "float32"),
            remat=pretrained_or(True, False),
            remat_matmuls=False,
        ),
        objective=model.Elbo(canvas_size=aux.canvas_size),
        pretrained=pretrained_or(model.Pretrained(aux.checkpoint), None),
        lora=pretrained_or(model.LoRA(rank=16), None),
    )
    cfg.train_losses = {
        name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "encoder")
    }

    cfg.aux.learning_rate = pretrained_or(choose(cfg.ref.model.lora, 1e-3, 2e-4), 2e-2)
    cfg.schedules = {
        "learning_rate": training.trapezoid(peak=aux.learning_rate, steps=cfg.ref.num_train_steps)
    }
    rate, backbone = cfg.ref.schedules["learning_rate"], cfg.ref.model.backbone
    muon = training.chain(
        clip=optax.clip_by_global_norm(max_norm=1.0),
        muon=training.muon(rate=rate, backbone=backbone, weight_decay=0.1),
    )
    cfg.optimizer = choose(
        cfg.ref.model.lora, training.lora_muon(rate=rate, backbone=backbone), muon
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=500, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    cfg.evals = {
        "likelihood": evaluation.Likelihood(
            window=aux.sequence_len,
            max_bytes=4000 if quick else pretrained_or(50_000, 500_000),
            dtype="float32",
        )
    }
    # These serve `predict`, `chat`, `serve` and `lm-eval`. Greedy text would soon repeat itself.
    samplers = {
        "diffusion": model.Confidence(threshold=0.95, joint=True),
        "autoregressive": model.Autoregressive(),
        "speculative": model.Speculative(),
    }
    options = {"temperature": 0.8, "dtype": "float32", "fuse_lora": True}
    for name, sampler in samplers.items():
        scorer = evaluation.TextScorer()
        cfg.evals[name] = evaluation.Evaluator(sampler=sampler, scorer=scorer, **options)
    return cfg
