"""A short adaptation of SmolLM2 to lineup puzzles, for reinforcement learning to improve.

    python train.py --cfg=configs/lineup.py    # About 8 minutes on two CPU cores.
    python train.py --cfg=configs/rl.py --cfg.warm_start=runs/lineup

The method is that of `adapt`, and it needs no data. It solves 56% of its held-out puzzles, and 75%
after reinforcement learning. docs/rl.md describes the task.
"""

from kauldron import konfig

with konfig.imports():
    from kauldron import kd

    from diffcanvas import data, evaluation, model, training
    from diffcanvas.data import lineup


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer(seed=0, workdir="runs/lineup", num_train_steps=80, log_metrics_every=20)
    cfg.validation_examples = 0  # A reference is only one of the right answers.
    cfg.aux = {
        "data": None,
        "checkpoint": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "learning_rate": 5e-3,
    }
    aux, task = cfg.ref.aux, lineup.Lineup()
    cfg.aux.tokenizer = aux.checkpoint

    shared: dict = {
        "default_data": lineup.Generated(count=5000),
        "task": task,
        "tokenizer": aux.tokenizer,
        "prompt_template": None,  # The checkpoint's own chat template.
        "prompt_len": 1024,
        "num_canvases": 2,
        "canvas_size": 8,
    }
    cfg.train_ds = data.CanvasDataset(
        bagz_path=aux.data, training=True, batch_size=8, batch_by_length=True, **shared
    )
    cfg.eval_ds = data.CanvasDataset(
        bagz_path=cfg.ref.train_ds.bagz_path,
        training=False,
        batch_size=16,
        slice_stop=256,
        random_slice=True,
        **shared,
    )

    cfg.model = training.DiffusionModel(
        backbone=model.Gemma(
            config=model.pretrained_config(aux.checkpoint),
            self_conditioning=False,
            dtype="auto",
            remat=True,
            remat_matmuls=False,
        ),
        objective=model.BlockDiffusion(
            canvas_size=8, encoder_weight=2.0, cut=True, falloff=1.0, streak=0.5
        ),
        pretrained=model.Pretrained(aux.checkpoint),
        lora=model.LoRA(rank=16),
    )
    cfg.train_losses = {
        name: kd.losses.Value(values=f"preds.{name}") for name in ("canvas", "encoder")
    }

    cfg.schedules = {
        "learning_rate": training.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, warm_up=10, decay=0.8
        )
    }
    cfg.optimizer = training.lora_muon(
        rate=cfg.ref.schedules["learning_rate"],
        backbone=cfg.ref.model.backbone,
        beta=0.8,
        adam_b2=0.95,
    )
    cfg.checkpointer = training.Checkpointer(save_interval_steps=250, max_to_keep=None)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    cfg.mesh = model.Mesh()

    # Unlike `adapt`, it reveals no tokens on trial. Most guesses of the next animal would be wrong,
    # and each of those costs a pass.
    cfg.evals = {
        "diffusion": evaluation.Evaluator(
            sampler=model.Confidence(threshold=0.95, joint=True),
            scorer=evaluation.TaskScorer(task=task),
            dtype="float32",
            fuse_lora=True,
            cache_opening=True,
        )
    }
    return cfg
