"""Turns an autoregressive decoder into a block diffusion model, with a LoRA.

    diffcanvas convert pairs.jsonl --out=DIR
    python train.py --cfg=configs/adapt.py --cfg.aux.data=DIR [--cfg.aux.checkpoint=FOLDER_OR_ID]

It takes 20 to 40 minutes on two CPU cores. On SNIPS it reaches 77% exact match, autoregressively
and by diffusion. docs/adapt.md gives the reason for each part.
"""

from kauldron import konfig

from diffcanvas.configs import is_quick
from diffcanvas.training.cfg.references import choose

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import data, evaluation, model, training
    from diffcanvas.data import text


def get_config(argument: str = "") -> konfig.ConfigDict:
    quick = is_quick(argument)
    cfg = training.Trainer(
        seed=0,
        workdir="runs/adapt_quick" if quick else "runs/adapt",
        num_train_steps=10 if quick else 520,
        log_metrics_every=20,
    )
    cfg.validation_examples = 8 if quick else 64
    cfg.aux = {
        "data": None,
        "checkpoint": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "system_prompt": "",
        "template_variables": None,  # Such as {"enable_thinking": False}.
        "epochs": None,  # If it is set, it decides the number of steps.
        "prompt_len": 1024,
        "num_canvases": None,  # Enough for the data's answers.
        "canvas_size": 8,
    }
    aux = cfg.ref.aux
    cfg.aux.tokenizer = aux.checkpoint

    shared = {
        "default_data": text.Orders(),  # A generated toy task, for when there is no `aux.data`.
        "tokenizer": aux.tokenizer,
        "prompt_template": None,  # The checkpoint's own chat template.
        "system_prompt": aux.system_prompt,
        "template_variables": aux.template_variables,
        "prompt_len": aux.prompt_len,
        "num_canvases": aux.num_canvases,
        "canvas_size": aux.canvas_size,
    }
    cfg.train_ds = data.CanvasDataset(
        bagz_path=aux.data, training=True, batch_size=8, batch_by_length=True, **shared
    )
    cfg.eval_ds = data.CanvasDataset(
        bagz_path=cfg.ref.train_ds.bagz_path,
        training=False,
        batch_size=16,
        slice_stop=8 if quick else 256,
        random_slice=True,
        **shared,
    )

    cfg.model = training.DiffusionModel(
        # A loop over the layers compiles quickly, and each shape of batch needs a program.
        backbone=model.Gemma(
            config=model.pretrained_config(aux.checkpoint),
            self_conditioning=False,
            dtype="auto",  # bfloat16 if the chip has it, or else float32.
            remat=True,
            remat_matmuls=False,
        ),
        objective=model.BlockDiffusion(
            canvas_size=aux.canvas_size, encoder_weight=2.0, cut=True, falloff=1.0, streak=0.5
        ),
        pretrained=model.Pretrained(aux.checkpoint),
        lora=model.LoRA(rank=16),
    )
    cfg.train_losses = {
        name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "encoder")
    }

    # With --cfg.model.lora=None, Adam trains every weight, at a lower rate.
    cfg.aux.learning_rate = choose(cfg.ref.model.lora, 5e-3, 5e-5)
    cfg.schedules = {
        "learning_rate": training.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, warm_up=10, decay=0.8
        )
    }
    rate = cfg.ref.schedules["learning_rate"]
    muon = training.lora_muon(rate=rate, backbone=cfg.ref.model.backbone, beta=0.8, adam_b2=0.95)
    adam = training.chain(
        clip=optax.clip_by_global_norm(max_norm=1.0), adam=optax.adam(learning_rate=rate, b2=0.95)
    )
    cfg.optimizer = choose(cfg.ref.model.lora, muon, adam)
    cfg.checkpointer = training.Checkpointer(save_interval_steps=250, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    samplers = {
        "diffusion": model.Confidence(threshold=0.95, joint=True, trial=0.3),
        "autoregressive": model.Autoregressive(),
        "speculative": model.Speculative(),
        "diffusion_threshold60": model.Confidence(threshold=0.6, joint=True, trial=0.3),
        "diffusion_threshold30": model.Confidence(threshold=0.3, joint=True, trial=0.3),
    }
    # In bfloat16, rounding would often decide between two tokens, and differently in each rule.
    options = {"dtype": "float32", "fuse_lora": True, "cache_opening": True}
    cfg.evals = {
        name: evaluation.Evaluator(sampler=sampler, scorer=evaluation.TextScorer(), **options)
        for name, sampler in samplers.items()
    }
    return cfg
