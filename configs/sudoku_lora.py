"""Google's LoRA recipe for DiffusionGemma 26B on Sudoku, for GPUs and TPUs. It has no layout.

    python train.py --cfg=configs/sudoku_lora.py --cfg.aux.data=DIR

--cfg.aux.checkpoint swaps in any other checkpoint. docs/scaling.md has the memory that it needs.
"""

from kauldron import konfig

from diffcanvas.configs import sudoku_denoising as small_gemma
from diffcanvas.data.tokenizing import chat

with konfig.imports():
    import optax

    from diffcanvas import evaluation, model, training
    from diffcanvas.data import sudoku

SYSTEM_PROMPT = (
    "Solve this Sudoku, in which 0 marks an empty cell. Reply with the solved grid alone, as "
    "digits separated by spaces."
)
TEMPLATE = chat.gemma_turns(SYSTEM_PROMPT)  # What the real checkpoint's chat template makes of it.


@konfig.ref_fn
def either(first: str, second: str) -> str:
    return first or second


def get_config() -> konfig.ConfigDict:
    cfg = small_gemma.get_config()
    cfg.workdir = "runs/sudoku_lora"
    cfg.num_train_steps = 2000
    cfg.log_metrics_every = 10
    cfg.aux.update(
        checkpoint="google/diffusiongemma-26B-A4B-it",
        tokenizer="",
        system_prompt=SYSTEM_PROMPT,
        learning_rate=1.5e-4,
    )

    for ds in (cfg.train_ds, cfg.eval_ds):
        ds.default_data = sudoku.Generated(count=2000, easy_share=0.9)
        ds.tokenizer = either(cfg.ref.aux.tokenizer, cfg.ref.aux.checkpoint)
        ds.prompt_template = ""  # The checkpoint's own chat template.
        ds.system_prompt = cfg.ref.aux.system_prompt
        ds.update(prompt_len=256, canvas_size=256, batch_size=8)

    cfg.model = training.DiffusionModel(
        backbone=model.Gemma(
            config=model.pretrained_config(cfg.ref.aux.checkpoint), dtype="bfloat16", remat=True
        ),
        objective=model.Denoising(
            noise=model.UniformNoise(), self_conditioning=0.5, encoder_weight=1.0
        ),
        pretrained=model.Pretrained(cfg.ref.aux.checkpoint),
        lora=model.LoRA(rank=8),
    )
    # Each of the `data` rows samples from its own copy of the weights, split along `model`.
    cfg.mesh = model.Mesh(
        data=1, embed="data", heads="model", hidden="model", experts="model", vocab="model"
    )
    cfg.schedules.learning_rate = training.cosine(
        cfg.ref.aux.learning_rate, steps=cfg.ref.num_train_steps, warm_up=100
    )
    cfg.optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(cfg.ref.schedules["learning_rate"], b1=0.95, b2=0.99, weight_decay=1e-4),
    )

    samplers = {
        f"sample_ar_steps{steps}{suffix}": model.DDIM(steps=steps, stop_entropy=stop_entropy)
        for steps in (32, 64, 96)
        for suffix, stop_entropy in (("", None), ("_early_stopping", 0.05))
    }
    cfg.evals = {
        name: evaluation.Evaluator(sampler=sampler, scorer=evaluation.SudokuScorer())
        for name, sampler in (samplers | {"entropy_bound": model.EntropyBound()}).items()
    }
    return cfg
