"""Tokenizers that are not Gemma's: token 0 is text, padding is EOS, and there may be no BOS."""

import json
import shutil

import pytest
import tokenizers
from etils import epath
from helpers import (
    TINY_TEXT,
    record_of,
    result_file,
    run,
    trainer_of,
    write_pairs,
    write_sentencepiece,
)

from diffcanvas.common.special_tokens import SpecialTokens
from diffcanvas.data import CanvasDataset, load_tokenizer
from diffcanvas.inference import export

TEXT, CONTROLS = "!abcdef", ["<|start|>", "<|end|>", "<|stop|>", "<|hide|>"]
START, END, STOP, HIDE = range(7, 11)
MASK_4 = "--cfg.model.objective.noise.mask_token=4"


def write_tokenizer(folder, *, opens_with=None, stops=None, **settings):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(TEXT)}, []))
    inner.add_special_tokens(CONTROLS)
    inner.decoder = tokenizers.decoders.Fuse()
    if opens_with:
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            f"{opens_with} $A", special_tokens=[(opens_with, inner.token_to_id(opens_with))]
        )
    folder.mkdir(exist_ok=True)
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"} | settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return folder


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"bos_token": None, "add_bos_token": False}, {}),  # As Qwen.
        ({"bos_token": "<|start|>", "pad_token": "<|end|>"}, {}),  # As SmolLM2.
        ({"bos_token": "<|start|>", "opens_with": "<|start|>"}, {"bos": START}),  # As Llama 3.
        ({"bos_token": {"content": "<|start|>"}, "add_bos_token": True}, {"bos": START}),
        ({"bos_token": "<|start|>", "chat_template": "{{ bos_token }}"}, {"bos": START}),
        ({"opens_with": "<|start|>", "add_bos_token": False}, {}),
        ({"pad_token": "<|stop|>", "mask_token": "<|hide|>"}, {"pad": STOP, "mask": HIDE}),
        ({"stops": [END, STOP]}, {"stop_tokens": (END, STOP)}),
    ],
)
def test_special_tokens_come_from_the_tokenizer_s_files(tmp_path, files, expected):
    defaults = {"bos": None, "eos": END, "pad": END, "mask": None, "stop_tokens": (END,)}
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, **files))
    assert tokenizer.special_ids == SpecialTokens(**defaults | expected)


def test_a_sentencepiece_file_has_its_own_ids(tmp_path):
    path = write_sentencepiece(tmp_path / "t.model", unk_id=0, bos_id=1, eos_id=2, pad_id=-1)
    found = load_tokenizer(path).special_ids
    assert (found.bos, found.eos, found.pad, found.mask, found.stop_tokens[0]) == (1, 2, 2, 3, 2)


def test_a_batch_has_lengths_and_its_own_padding_and_keeps_token_0(tmp_path):
    ds = CanvasDataset(
        bagz_path=write_pairs(tmp_path / "data", [("a!!", "!")], eval_fraction=1),
        tokenizer=write_tokenizer(tmp_path / "tokenizer"),
        **{"training": False, "batch_size": 1, "seed": 0},
        **{"prompt_len": 4, "num_canvases": 2, "canvas_size": 2},
    )
    batch = {name: x.ravel().tolist() for name, x in next(iter(ds)).items()}
    assert (batch["prompt"], batch["prompt_length"]) == ([1, 0, 0, END], [3])
    assert (batch["canvas"], batch["canvas_mask"]) == ([0, END, END, END], [1, 1, 0, 0])
    assert batch["encoder_target_mask"] == [1, 1, 1, 0, 1, 0, 0, 0]
    assert (batch["prompt_tokens_length"], batch["response_tokens_length"]) == ([3], [1])


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        ([], 11),  # The first row that the tokenizer does not use.
        (["--cfg.*_ds.special_tokens={'mask': '<|hide|>'}"], HIDE),
        ([MASK_4], 4),
        (["--cfg.model.backbone.config.num_embed=11"], "no mask token from this tokenizer"),
        (["--cfg.model.backbone.config.num_embed=10", MASK_4], 4),  # It lacks one unused control.
        (["--cfg.model.backbone.config.num_embed=6", MASK_4], "11 tokens and the model only 6"),
        (["--cfg.model.objective.noise.mask_token=263"], "has only 263 tokens"),
        (["--cfg.train_ds.special_tokens={'bos': 7}"], "differ in their tokenizer"),
        (["--cfg.*_ds.special_tokens={'msk': 7}"], "no special token 'msk'"),
        (["--cfg.*_ds.special_tokens={'eos': '<x>'}"], "'<x>' as eos"),
    ],
)
def test_masking_noise_takes_its_token_from_the_tokenizer(tmp_path, flags, outcome):
    flags = [f.replace("*", split) for f in flags for split in ("train", "eval")]
    masking = "--cfg.model.objective.noise=py::diffcanvas.model.MaskingNoise()"

    def mask_token():
        trainer = trainer_of(
            *TINY_TEXT, f"--cfg.aux.tokenizer={write_tokenizer(tmp_path)}", masking, *flags
        )
        trainer.check_fit()
        return trainer.evals["entropy_bound"].decoder().noise.mask_token

    if isinstance(outcome, int):
        assert mask_token() == outcome
    else:
        with pytest.raises(ValueError, match=outcome):
            mask_token()


def test_an_export_s_tokenizer_has_the_run_s_tokens_and_the_base_s_other_settings(tmp_path, capsys):
    base = load_tokenizer(write_tokenizer(tmp_path / "base", chat_template="Hi"))
    folder = epath.Path(shutil.copytree(tmp_path / "base", tmp_path / "export"))
    export._add_tokenizer(folder, tuned := base.with_special({"bos": START, "mask": HIDE}))
    assert load_tokenizer(folder).special_ids == tuned.special_ids
    assert json.loads((folder / "tokenizer_config.json").read_text())["chat_template"] == "Hi"
    export._add_tokenizer(folder, tuned.with_special({"stop_tokens": [STOP]}))
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [
        END,
        STOP,
    ]
    assert capsys.readouterr().err == ""
    export._add_tokenizer(folder, tuned.with_special({"stop_tokens": ["a"]}))
    assert "cannot express" in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_learns_to_tell_prompts_apart_by_trailing_zeros_and_to_stop(tmp_path, capsys):
    pairs = [("a", "d"), ("a!", "!!"), ("a!!", "e!d"), ("!", "")]
    tokenizer = write_tokenizer(tmp_path / "tokenizer", stops=[END, STOP])
    flags = [
        f"--cfg.aux.data={write_pairs(tmp_path / 'data', pairs * 2, eval_fraction=0)}",
        f"--cfg.aux.tokenizer={tokenizer}",
        f"--cfg.workdir={tmp_path}/run",
        "--cfg.model.backbone.config.num_embed=12",
        "--cfg.model.objective.noise=py::diffcanvas.model.MaskingNoise()",
        "--cfg.evals.entropy_bound.sampler.steps=8",
    ]
    run("train", *TINY_TEXT, *flags, "--cfg.num_train_steps=800", "--cfg.evaluate_at_end=False")
    assert record_of(tmp_path / "run").special_tokens["stop_tokens"] == [END, STOP]

    (tokenizer / "tokenizer.json").unlink()  # The workdir has all that it needs.
    lines = [json.dumps({"prompt": prompt, "response": answer}) for prompt, answer in pairs]
    (tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    run("eval", f"--cfg.workdir={tmp_path}/run", f"--examples={tmp_path}/pairs.jsonl")
    rows = result_file(tmp_path / "run", "predictions.jsonl")
    assert [(row["prompt"], row["prediction"]) for row in rows] == pairs
