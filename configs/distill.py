"""Teaches a trained run to answer in fewer passes, by training it on its own answers.

    python train.py --cfg=configs/distill.py --cfg.warm_start=runs/adapt [--cfg.aux.data=PROMPTS]

The model, tokenizer and prompt are the run's. So is the data, unless `aux.data` names a dataset or
a file of prompts, which need no answers. From `adapt` on SNIPS it takes 45 minutes on two CPU
cores with bfloat16, and `speculative` then gives the teacher's text at 4.3 tokens a pass.
docs/distill.md gives the reason for each part.
"""

from typing import Any

from kauldron import konfig

from diffcanvas.common.errors import UserError
from diffcanvas.common.trees import callable_name
from diffcanvas.inference.own_answers import split_of
from diffcanvas.training.cfg.continuing import from_run
from diffcanvas.training.cfg.shorthand import set_thresholds

with konfig.imports():
    import optax

    from diffcanvas import model, training
    from diffcanvas.inference import own_answers

THRESHOLDS = (1.0, 0.6, 0.3)  # The closing table's curve.


@konfig.ref_fn
def canvases_holding(tokens: int, canvas_size: int) -> int:
    return -(-tokens // canvas_size)


def get_config(warm_start: str = "") -> konfig.ConfigDict:
    cfg, teacher = from_run(warm_start)
    objective = callable_name(dict(cfg.model.objective))
    if objective == "Elbo":
        raise UserError(f"{teacher.workdir} continues raw text, and has no prompts to answer.")
    if objective in ("MaskedDiffusion", "MaskedBlocks"):
        raise UserError(
            f"{teacher.workdir} is a LLaDA, Dream, SDAR or LLaDA2 model, and distill has no "
            f"recipe for its objective, {objective}. It changes the noise of Denoising or "
            "BlockDiffusion. For fewer passes, try lower thresholds with `eval --thresholds`."
        )
    is_adapted = objective == "BlockDiffusion"
    cfg.workdir = "runs/distill"
    cfg.num_train_steps = 800 if is_adapted else 2000
    cfg.log_metrics_every = 20
    cfg.validation_examples = 0  # The references are not what it learns.
    cfg.aux.data = None
    cfg.aux.prompts = 4000 if is_adapted else 16_000
    aux = cfg.ref.aux

    if "eval_ds" in cfg:
        cfg.eval_ds.bagz_path = konfig.ref_fn(split_of, aux.data, cfg.eval_ds.bagz_path)
    cfg.train_ds.update(bagz_path=None, slice_start=None, slice_stop=None)
    cfg.train_ds.skip_long = cfg.train_ds.get("skip_long", False)
    cfg.train_ds.default_data = own_answers.OwnAnswers(
        workdir=teacher.workdir,
        step=teacher.step,
        ema=teacher.ema,
        checkpoint=aux.checkpoint if "checkpoint" in cfg.aux else None,
        data=aux.data,
        scored=cfg.ref.eval_ds.bagz_path if "eval_ds" in cfg else None,
        count=aux.prompts,
        skip_long=cfg.ref.train_ds.skip_long,
        sampler=model.Autoregressive() if is_adapted else None,
    )

    noise = cfg.model.objective.get("noise")
    if is_adapted:
        cfg.aux.canvas_size = 16  # A pass can reveal no more tokens than this.
        for ds in (cfg[name] for name in ("train_ds", "eval_ds") if name in cfg):
            ds.num_canvases = canvases_holding(ds.num_canvases * ds.canvas_size, aux.canvas_size)
            ds.canvas_size = aux.canvas_size
        cfg.model.backbone.draft_mlp = cfg.model.backbone.get("draft_mlp") or 128
        cfg.model.objective = model.BlockDiffusion(
            noise=noise or model.MaskingNoise(),
            canvas_size=aux.canvas_size,
            encoder_weight=0.0,  # No trained weight affects the encoder.
            cut=True,
            copies=2,
            falloff=1.0,
            streak=0.5,
            max_clean=0.2,
        )
    elif objective == "Denoising":
        cfg.model.objective.wholly_corrupted = 0.5
        for field in ("prompt_dropout", "renaming"):  # The student checks no answers.
            if field in cfg.model.objective:
                cfg.model.objective[field] = 0.0

    backbone = cfg.ref.model.backbone
    is_lora, is_pretrained = bool(cfg.model.get("lora")), bool(cfg.model.get("pretrained"))
    if is_adapted:
        cfg.aux.learning_rate = 2.5e-3
    elif is_pretrained:
        cfg.aux.learning_rate = 1.5e-4 if is_lora else 5e-5
    else:
        cfg.aux.learning_rate = 2e-3
    cfg.schedules = {
        "learning_rate": training.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, warm_up=20, decay=0.8
        )
    }
    rate, clip = cfg.ref.schedules["learning_rate"], optax.clip_by_global_norm(max_norm=1.0)
    if is_adapted:
        muon = training.lora_muon(rate=rate, backbone=backbone, beta=0.8, adam_b2=0.95)
        cfg.optimizer = training.drafts_only(inner=muon)
    elif is_pretrained:
        cfg.optimizer = training.chain(clip=clip, adam=optax.adam(learning_rate=rate, b2=0.95))
    else:
        cfg.optimizer = training.chain(clip=clip, muon=training.muon(rate=rate, backbone=backbone))
    cfg.checkpointer = training.Checkpointer(save_interval_steps=200, max_to_keep=None)

    # Under uniform noise, or with a search, no threshold applies. The run's evaluators then stay.
    masks = callable_name(dict(noise)) == "MaskingNoise" if noise else is_adapted
    if masks and objective in ("BlockDiffusion", "Denoising"):
        first = next(each for each in cfg.evals.values() if "sampler" in each)
        rule: Any = {"joint": True, "trial": 0.3} if is_adapted else {"from_the_left": False}
        samplers: Any = {"diffusion": model.Confidence(threshold=0.95, **rule)}
        if is_adapted:
            samplers["autoregressive"] = model.Autoregressive()
            samplers["speculative"] = model.Speculative()
        del cfg["evals"]
        cfg.evals = {
            name: konfig.ConfigDict({**first, "sampler": sampler})
            for name, sampler in samplers.items()
        }
        set_thresholds(cfg, THRESHOLDS)
        cfg.threshold_search = training.ThresholdSearch(evaluator="diffusion")
    return cfg
