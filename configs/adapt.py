"""Turns an autoregressive decoder into a block diffusion model, with a LoRA.

About 40 minutes on two CPU cores. On SNIPS, 76% exact match greedily and 74% by diffusion.

diffcanvas convert pairs.jsonl --out=DIR
python train.py --cfg=configs/adapt.py --cfg.aux.data=DIR [--cfg.aux.checkpoint=FOLDER_OR_ID]
"""

from kauldron import konfig

from diffcanvas.configs.text import choose

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import data, evaluation, model, training
    from diffcanvas.data import text


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer(seed=0, workdir="runs/adapt", num_train_steps=520, log_metrics_every=20)
    cfg.validation_examples = 64
    cfg.aux = {
        "data": "",
        "checkpoint": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "tokenizer": "",
        "system_prompt": "",
        "prompt_len": 1024,
        "num_canvases": 32,
        "canvas_size": 8,
        "learning_rate": 0.0,  # 0 stands for the default of a LoRA, or of full fine-tuning.
    }
    aux = cfg.ref.aux

    shared = {
        "bagz_path": aux.data,
        "default_data": text.Orders(),
        "tokenizer": choose(aux.tokenizer, aux.tokenizer, aux.checkpoint),
        "prompt_template": "",  # The checkpoint's own chat template.
        "system_prompt": aux.system_prompt,
        "prompt_len": aux.prompt_len,
        "num_canvases": aux.num_canvases,
        "canvas_size": aux.canvas_size,
    }
    cfg.train_ds = data.CanvasDataset(training=True, batch_size=8, batch_by_length=True, **shared)
    # One way only: an override of the evaluation's data must not change the training's.
    shared["bagz_path"] = cfg.train_ds.get_oneway_ref("bagz_path")
    cfg.eval_ds = data.CanvasDataset(training=False, batch_size=16, slice_stop=256, **shared)

    cfg.model = training.DiffusionModel(
        # A loop over the layers compiles quickly, and batches of many shapes each need a program.
        backbone=model.Gemma(
            config=model.pretrained_config(aux.checkpoint),
            self_conditioning=False,
            dtype="bfloat16",
            remat=True,
            remat_matmuls=False,
        ),
        objective=model.BlockDiffusion(canvas_size=aux.canvas_size, encoder_weight=3.0),
        pretrained=model.Pretrained(aux.checkpoint),
        lora=model.LoRA(rank=16),
    )

    peak = choose(aux.learning_rate, aux.learning_rate, choose(cfg.ref.model.lora, 5e-3, 5e-5))
    cfg.schedules = {
        "learning_rate": training.trapezoid(peak, cfg.ref.num_train_steps, warm_up=10, decay=0.8)
    }
    rate = cfg.ref.schedules["learning_rate"]
    muon = training.lora_muon(rate, cfg.ref.model.backbone, beta=0.8, adam_b2=0.95)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b2=0.95))
    cfg.optimizer = choose(cfg.ref.model.lora, muon, adam)
    cfg.checkpointer = training.Checkpointer(save_interval_steps=250, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    samplers = {
        "diffusion": model.Confidence(threshold=0.95, trial=0.3),
        "autoregressive": model.Autoregressive(),
        "speculative": model.Speculative(),
        "diffusion_threshold60": model.Confidence(threshold=0.6, trial=0.3),
        "diffusion_threshold30": model.Confidence(threshold=0.3, trial=0.3),
    }
    # In bfloat16, rounding would often decide between two tokens, and differently in each rule.
    options = {"dtype": "float32", "fuse_lora": True, "cache_opening": True}
    cfg.evals = {
        name: evaluation.Evaluator(sampler=sampler, scorer=evaluation.TextScorer(), **options)
        for name, sampler in samplers.items()
    }
    return cfg
