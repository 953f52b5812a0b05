"""Improves a trained run by reinforcement learning: it rewards the model's own answers.

    python train.py --cfg=configs/rl.py --cfg.warm_start=runs/adapt \\
        [--cfg.aux.data=PROMPTS] [--cfg.aux.reward=MODULE:FUNCTION]

The model, tokenizer and prompt are the run's. So is the data, unless `aux.data` names a dataset or
a file of prompts. The default reward is the task's checker. docs/rl.md explains the method.
"""

from typing import Any

from kauldron import konfig

from diffcanvas.common.errors import UserError
from diffcanvas.common.trees import callable_name
from diffcanvas.evaluation.scorers.reward import CHECKER, is_off, is_users
from diffcanvas.training.cfg import continuing
from diffcanvas.training.cfg.references import choose

with konfig.imports():
    import optax
    from kauldron import kd

    from diffcanvas import data, evaluation, model, training
    from diffcanvas.data import sudoku

COLUMNS = ("prompt_column", "response_column")


def take_prompts(cfg: konfig.ConfigDict, *, keeps_rows: Any) -> Any:
    """Points the run's datasets at `aux.data`, which may be a file. Returns their task."""
    records = continuing.undistilled(cfg.train_ds)
    cfg.aux.data = own_data = records.pop("bagz_path")
    for name in COLUMNS:
        cfg.aux[name] = (cfg.train_ds.get("file_columns") or {}).get(name, "")
    aux = cfg.ref.aux
    is_other = konfig.ref_fn(lambda path: path != own_data, aux.data)

    is_sudoku = callable_name(dict(cfg.train_ds)) == "make_sudoku_ds"
    task: Any = cfg.train_ds.get("task") or (sudoku.Sudoku() if is_sudoku else data.Task())
    task.keeps_rows = keeps_rows
    for name, value in (records | {"num_workers": 0}).items():
        cfg.train_ds[name] = value
    cfg.train_ds.bagz_path = aux.data
    if "eval_ds" in cfg:
        scored = cfg.eval_ds.get("bagz_path")
        same = scored == own_data
        cfg.eval_ds.bagz_path = (
            cfg.ref.train_ds.bagz_path if same else choose(is_other, aux.data, scored)
        )
    for ds in (cfg[name] for name in ("train_ds", "eval_ds") if name in cfg):
        ds.task = task
        ds.file_columns = {name: getattr(aux, name) for name in COLUMNS}
        # A slice belongs to the run's own records. In evaluation, a stop alone is a sample's size.
        if ds is cfg.train_ds or ds.get("slice_start") is not None:
            for name in (x for x in ("slice_start", "slice_stop") if ds.get(x) is not None):
                ds[name] = choose(is_other, None, ds[name])
    return task


def get_config(warm_start: str = "") -> konfig.ConfigDict:
    if warm_start.endswith(".py"):
        cfg = continuing.from_pretrained(warm_start)
    else:
        cfg, _ = continuing.from_run(warm_start)
    objective = konfig.resolve(cfg.model.objective)
    if getattr(objective, "reads_documents", False):
        raise UserError(f"{warm_start} continues raw text, and has no prompts to answer.")
    sampling = [each for each in cfg.evals.values() if "sampler" in each]
    # A search cannot be replayed, so this is the first evaluator with another sampler, if any.
    first = min(sampling, key=lambda each: callable_name(dict(each.sampler)).endswith("Search"))
    is_lora, is_pretrained = bool(cfg.model.get("lora")), bool(cfg.model.get("pretrained"))
    is_adapted = callable_name(dict(cfg.model.objective)) == "BlockDiffusion"
    takes_muon = is_adapted and is_lora  # As in `adapt`.
    cfg.workdir = "runs/rl"
    cfg.num_train_steps = 100 if is_pretrained else 1000
    cfg.log_metrics_every = 10 if is_pretrained else 50
    cfg.validation_examples = 0  # The references are not what it learns.

    cfg.aux.reward = earlier = first.scorer.get("reward", CHECKER)
    cfg.aux.pass_cost = 0.0
    cfg.aux.supervised_weight = 1.0
    cfg.aux.learning_rate = 2e-3 if takes_muon else 2e-4
    if is_pretrained and not is_lora:
        cfg.aux.learning_rate = 1e-5
    aux = cfg.ref.aux
    # With the reward turned off, the evaluators score what they did before.
    scored = konfig.ref_fn(lambda name: earlier if is_off(name) else name, aux.reward)
    task = take_prompts(cfg, keeps_rows=konfig.ref_fn(is_users, scored))

    # The encoder scores an answer in one pass, and so is the cheaper one to train. But only the
    # denoiser can learn to take fewer passes.
    if is_adapted:
        diffusion = model.Confidence(threshold=0.95, joint=True)
        sampler = choose(aux.pass_cost, diffusion, model.Autoregressive())
    elif not objective.noise.visible and getattr(objective, "encoder_weight", None):
        sampler = model.Autoregressive()  # No sampler of uniform noise can be replayed.
    else:
        sampler = konfig.ConfigDict({k: x for k, x in first.sampler.items() if k != "__id__"})
    cfg.reinforcement = training.Reinforcement(
        sampler=sampler, reward=aux.reward, pass_cost=aux.pass_cost
    )
    if is_lora and first.get("fuse_lora"):  # In fewer bits, merging would round away small updates.
        dtype = cfg.ref.model.backbone.dtype
        cfg.reinforcement.fuse_lora = konfig.ref_fn(lambda name: name == "float32", dtype)
    # The trainer adds the loss `policy`, whose weight is 1.
    if "train_losses" in cfg:
        del cfg["train_losses"]
    cfg.train_losses = {
        name: kd.losses.Value(values=f"preds.{name}", weight=aux.supervised_weight)
        for name in objective.loss_names
    }

    cfg.schedules = {
        "learning_rate": training.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, warm_up=10
        )
    }
    rate = cfg.ref.schedules["learning_rate"]
    if takes_muon:
        muon = training.lora_muon(
            rate=rate, backbone=cfg.ref.model.backbone, beta=0.8, adam_b2=0.95
        )
        cfg.optimizer = training.skip_zero_gradients(inner=muon)
    else:
        clip = optax.clip_by_global_norm(max_norm=1.0)
        cfg.optimizer = training.chain(clip=clip, adam=optax.adam(learning_rate=rate, b2=0.95))
    cfg.checkpointer = training.Checkpointer(
        save_interval_steps=50 if is_pretrained else 500, max_to_keep=None
    )

    # Each evaluator runs twice, before and after. It scores what is rewarded.
    is_unscored = konfig.ref_fn(lambda name: name != CHECKER, scored)
    for name, each in list(cfg.evals.items()):
        if name.rpartition("_threshold")[0] in list(cfg.evals):
            del cfg.evals[name]
        elif "scorer" in each:
            scorer = evaluation.RewardScorer(reward=scored, task=task)
            is_earlier = "reward" in each.scorer
            each.scorer = scorer if is_earlier else choose(is_unscored, scorer, each.scorer)
    return cfg
