"""Prompts and responses: a small byte-level Gemma from scratch, or a LoRA on a checkpoint.

    diffcanvas convert pairs.jsonl --out=DIR
    python train.py --cfg=configs/text.py --cfg.aux.data=DIR [--cfg.aux.checkpoint=FOLDER_OR_ID]

Naming a checkpoint selects the first argument of each `pretrained_or` below. A LLaDA, Dream, SDAR
or LLaDA2 checkpoint also brings the parts that `family` chooses; see docs/diffusion_checkpoints.md.
"""

from typing import Any

from kauldron import konfig

from diffcanvas.training.cfg.by_family import ByFamily
from diffcanvas.training.cfg.references import choose

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import data, evaluation, model, training


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer(seed=0, workdir="runs/text", num_train_steps=1000, log_metrics_every=20)
    cfg.aux = {
        "data": None,
        "checkpoint": None,
        "system_prompt": "",
        "template_variables": None,  # Such as {"enable_thinking": False}.
        "epochs": None,  # If it is set, it decides the number of steps.
        "prompt_len": 1024,
        "num_canvases": None,  # Enough for the data's answers.
    }
    aux = cfg.ref.aux
    family = ByFamily(aux.checkpoint)

    def pretrained_or(pretrained: Any, from_scratch: Any) -> Any:
        return choose(aux.checkpoint, pretrained, from_scratch)

    cfg.aux.canvas_size = family.canvas_size(otherwise=64)
    cfg.aux.tokenizer = pretrained_or(aux.checkpoint, "bytes")
    cfg.aux.learning_rate = pretrained_or(1.5e-4, 5e-3)

    shared = {
        "tokenizer": aux.tokenizer,
        "prompt_template": pretrained_or(None, "{text}"),  # None is the checkpoint's chat template.
        "system_prompt": aux.system_prompt,
        "template_variables": aux.template_variables,
        "prompt_len": aux.prompt_len,
        "num_canvases": aux.num_canvases,
        "canvas_size": aux.canvas_size,
        "batch_size": 8,
    }
    cfg.train_ds = data.CanvasDataset(
        bagz_path=aux.data,
        training=True,
        bucket_prompts=True,
        batch_by_length=family.batch_by_length(),
        **shared,
    )
    cfg.eval_ds = data.CanvasDataset(bagz_path=cfg.ref.train_ds.bagz_path, training=False, **shared)

    small = model.GemmaConfig(
        num_embed=263,
        embed_dim=96,
        hidden_dim=256,
        num_heads=3,
        head_dim=32,
        num_kv_heads=1,
        attention_types="LLG",
    )
    gemma = model.Gemma(
        config=pretrained_or(model.pretrained_config(aux.checkpoint), small),
        dtype=pretrained_or("auto", "float32"),
        remat=pretrained_or(True, False),
    )
    ds = cfg.ref.train_ds
    cfg.model = training.DiffusionModel(
        backbone=family.backbone(ds, dtype="auto", remat=True, otherwise=gemma),
        objective=family.objective(ds, otherwise=model.Denoising(num_canvases=aux.num_canvases)),
        pretrained=pretrained_or(model.Pretrained(aux.checkpoint), None),
        lora=pretrained_or(model.LoRA(rank=8), None),
    )
    losses = {name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "encoder")}
    cfg.train_losses = family.choose({"canvas": losses["canvas"]}, otherwise=losses)

    cfg.schedules = {
        "learning_rate": training.trapezoid(peak=aux.learning_rate, steps=cfg.ref.num_train_steps)
    }
    cfg.optimizer = training.chain(
        clip=optax.clip_by_global_norm(max_norm=1.0),
        # It leaves a LoRA's factors to Adam.
        muon=training.muon(
            rate=cfg.ref.schedules["learning_rate"], backbone=cfg.ref.model.backbone
        ),
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=250, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()
    scorer = evaluation.TextScorer()
    evaluator = evaluation.Evaluator(sampler=model.EntropyBound(), scorer=scorer)
    cfg.evals = family.evals(scorer, otherwise={"entropy_bound": evaluator})
    return cfg
