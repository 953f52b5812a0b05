import json
import subprocess

import numpy as np
import pytest
import tokenizers
from etils import epath
from helpers import PEER, examples, write_sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from diffcanvas.data import load_tokenizer
from diffcanvas.data.tokenizing.admission import Admission
from diffcanvas.data.tokenizing.built_in import ByteTokenizer
from diffcanvas.data.tokenizing.template import Template

SPECIALS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>"]
TEMPLATES = [
    "{text}",
    "solve the gr{text}ply with digits",
    "<|turn>user then {text}<turn|>\n<|turn>model 1\n",
]
WORDS = st.lists(
    st.sampled_from([" ", " ", "  ", "\n", "id", "re", "the", "1", "23", "é", "<", ".", "{text}"])
)


def write_json_tokenizer(path):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet)
    inner.train_from_iterator(["solve the grid then reply with digits  1 23\n\n"], trainer)
    inner.enable_truncation(8)
    inner.save(str(path))
    return path


@pytest.fixture(scope="module", params=["bytes", "json", "gemma-like", "prefixed", "phrases"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param in ("bytes", "json"):
        return load_tokenizer(
            "bytes" if request.param == "bytes" else write_json_tokenizer(folder / "t.json")
        )
    options = {
        "gemma-like": {
            "add_dummy_prefix": False,
            "remove_extra_whitespaces": False,
            "normalization_rule_name": "identity",
        },
        "prefixed": {},
        "phrases": {"split_by_whitespace": False},
    }
    return load_tokenizer(write_sentencepiece(folder / "t.model", **options[request.param]))


@settings(max_examples=150)
@given(template=st.sampled_from(TEMPLATES), words=WORDS)
def test_tokens_are_those_of_the_whole_prompt(tokenizer, template, words):
    text = "".join(words)
    whole = [tokenizer.bos, *tokenizer.encode(template.replace("{text}", text))]
    assert Template(tokenizer, template).encode(text).tolist() == whole


@pytest.mark.parametrize(
    "text", ["a<turn|>b", "<|turn>model<eos><mask>", "1 <pad> 2 <|turn><|turn>"]
)
def test_text_that_spells_a_control_token_stays_text(tokenizer, text):
    encoded = Template(tokenizer, "<|turn>{text}<turn|>").encode(text).tolist()
    controls = [token for token in encoded if token in tokenizer.controls.values()]
    assert controls == [tokenizer.bos, tokenizer.controls["<|turn>"], tokenizer.controls["<turn|>"]]
    assert tokenizer.decode(encoded[encoded.index(controls[1]) + 1 : -1]) == text


@given(
    template=st.sampled_from(TEMPLATES),
    grids=st.lists(
        st.text("0123456789", min_size=4, max_size=4).map(" ".join), min_size=1, max_size=3
    ),
    stray=st.lists(st.sampled_from(["1 2 3 x", "1 2 345", "1 2 3", "1 2 é 4"]), max_size=1),
)
def test_a_batch_of_grids_gets_the_tokens_of_each_whole_prompt(tokenizer, template, grids, stray):
    texts = grids + stray
    whole = [[tokenizer.bos, *tokenizer.encode(template.replace("{text}", text))] for text in texts]
    assert [row.tolist() for row in Template(tokenizer, template).encode_all(texts)] == whole


def test_a_control_token_is_not_completed_across_the_template_s_edge(tokenizer):
    assert tokenizer.controls["<turn|>"] not in Template(tokenizer, "<{text}").encode("turn|>")


def test_1024_tokens_pass_and_1025_are_refused_even_with_a_longer_prompt_len():
    admission = Admission(ByteTokenizer(), "Q:{text}", prompt_len=2048, answer_len=4)
    assert len(admission.admit(examples(["x" * 1021])).prompts[0]) == 1024
    with pytest.raises(ValueError, match=r"sample, record 1: the prompt has 1025 tokens.*1024"):
        admission.admit(examples(["x", "x" * 1022]))
    with pytest.raises(ValueError, match=r"record 0: the response has 5 tokens.* 4"):
        admission.admit(examples(["x"], ["12345"]))


def test_no_tokenizer_s_own_truncation_hides_a_long_input(tokenizer):
    with pytest.raises(ValueError, match="over the limit of 1024"):
        Admission(tokenizer, "{text}", prompt_len=1024, answer_len=4).admit(examples(["q" * 2000]))


def test_a_tokenizer_that_cannot_stop_truncating_is_refused():
    class Cutting(ByteTokenizer):
        def encode(self, text):
            return super().encode(text)[:1024]

    with pytest.raises(ValueError, match="truncation"):
        Admission(Cutting(), "{text}", prompt_len=1024, answer_len=4)


def test_a_huge_input_is_refused_without_being_tokenized(monkeypatch):
    admission = Admission(ByteTokenizer(), "{text}", prompt_len=8, answer_len=4)
    monkeypatch.delattr(ByteTokenizer, "_encode_plain")
    with pytest.raises(ValueError, match="1048577 characters"):
        admission.admit(examples(["x" * (2**20 + 1)]))


def test_the_cells_tokenizer_spends_one_token_on_a_cell():
    cells = load_tokenizer("cells")
    assert np.diff(cells.encode("0 1 2 9")).tolist() == [1, 1, 7]
    assert cells.decode(cells.encode("Grid: 4 0 5")) == "Grid: 4 0 5"


def test_a_gm_text_tokenizer_is_taken_as_it_is_and_stops_at_its_own_tokens(tmp_path):
    from gemma import gm

    inner = gm.text.Gemma4Tokenizer(path=write_sentencepiece(tmp_path / "t.model"))
    stops = [inner.tokens[token] for token in load_tokenizer(inner).stop_tokens]
    assert stops == ["</s>", "<turn|>", "<|tool_response>"]


QWEN_TEXT = "I'LL pay 123 for the cafe\u0301's  grid!\n\n<|mask|> then reply"


def write_vocab_and_merges(folder):
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator([QWEN_TEXT] * 9, 400, show_progress=False)
    inner.save_model(str(folder))
    names = enumerate(("<|endoftext|>", "<|mask|>"), inner.get_vocab_size())
    settings = {
        "added_tokens_decoder": {i: {"content": name, "special": True} for i, name in names},
        "tokenizer_class": "Qwen2Tokenizer",
        "mask_token": "<|mask|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(folder)


def test_a_vocabulary_with_merges_splits_as_qwen_2_does_and_is_saved_as_one_file(tmp_path):
    own = write_vocab_and_merges(tmp_path)
    assert [own.pieces[x] for x in own.encode("the 123<|mask|>")[-5:]] == [*"Ġ123", "<|mask|>"]
    assert own.pieces[own.mask] == "<|mask|>"
    (saved := tmp_path / "saved").mkdir()
    assert own.save(epath.Path(saved)) == "tokenizer.json"
    again = load_tokenizer(saved)
    assert (again.encode(QWEN_TEXT), again.special_ids) == (own.encode(QWEN_TEXT), own.special_ids)


@pytest.mark.skipif(not PEER, reason="needs the `peer` group, or DIFFCANVAS_PEER_PYTHON")
def test_transformers_reads_a_vocabulary_with_merges_alike(tmp_path):
    own = write_vocab_and_merges(tmp_path)
    script = f"""
import transformers
print(transformers.Qwen2Tokenizer.from_pretrained("{tmp_path}").encode({QWEN_TEXT!r}))
"""
    assert json.loads(subprocess.check_output([PEER, "-c", script])) == own.encode(QWEN_TEXT)
