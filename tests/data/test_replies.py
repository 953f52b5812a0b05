"""The model's turn has the tokens of the whole rendered conversation."""

import dataclasses
import datetime
import string

import pytest
import tokenizers
from helpers import examples
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.data import CanvasDataset, load_tokenizer
from diffcanvas.data.conversations import Turn
from diffcanvas.data.tokenizing import chat

CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ BODY }}<|im_end|>\n{% endfor %}"
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\nMORE{% endif %}"
CHATML = TURN.replace("BODY", "m.content") + ASK.replace("MORE", "")
LLAMA_2 = (
    "<s>{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
    "else ' ' + m.content.strip() + ' </s>' }}{% endfor %}"
)
THINKS = "('<think>\n' + m.get('reasoning_content', '') + '\n</think>\n\n') * (m.role != 'user')"
QWEN_3 = TURN.replace("BODY", f"{THINKS} + m.content") + ASK.replace(
    "MORE", "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '' }}"
)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """As in Llama 2, the tokenizer puts a space before a text."""
    pieces = [*"▁\n", *string.ascii_letters, *string.digits, *"<>|[]/_.", "▁a", "\n\n"]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("\n", "\n")])
    inner = tokenizers.Tokenizer(model)
    inner.add_special_tokens(CONTROLS)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    inner.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    inner.save(str(path := tmp_path_factory.mktemp("llama") / "tokenizer.json"))
    loaded = load_tokenizer(path, {"bos": "<s>"})

    def make(template, **fields):
        (tokenizer := loaded.with_special({})).chat_template = template
        sizes = {"batch_size": 1, "prompt_len": 1024, "num_canvases": None, "canvas_size": 4}
        given = {"prompt_template": None, "tokenizer": tokenizer, **sizes} | fields
        return CanvasDataset(bagz_path=None, training=True, **given)

    return make


def spelt(ds, answer, thought=""):
    """The pieces of the prompt `q` and of its answer, up to the end of the turn."""
    found = ds.admission.admit(dataclasses.replace(examples(["q"], [answer]), thoughts=[thought]))
    tokens = (found.prompts[0], [*found.answers[0], ds.admission.replies.end])
    return [[ds.loaded_tokenizer.pieces[token] for token in each] for each in tokens]


@given(st.sampled_from([CHATML, LLAMA_2, QWEN_3]), st.text("ab1 \n", max_size=6))
def test_an_answer_has_its_tokens_in_the_whole_conversation(dataset, template, rest):
    ds, answer = dataset(template), f"a{rest}"
    whole = chat.render(ds.loaded_tokenizer, ds.prompt, [Turn("user", "q")], {"content": answer})
    expected = [ds.loaded_tokenizer.pieces[x] for x in ds.loaded_tokenizer.encode(whole.rstrip())]
    prompt, reply = spelt(ds, answer)
    assert prompt + reply == expected
    assert reply[-1] == ("</s>" if template == LLAMA_2 else "<|im_end|>")
    assert ds.admission.replies.end in ds.admission.replies.stop_tokens
    (tokens,) = ds.admission.replies.encode([answer])
    kept = answer.strip() if template == LLAMA_2 else answer
    assert ds.admission.replies.decode(tokens.tolist()).answer == kept


def test_an_answer_never_changes_the_prompt_s_last_token(dataset):
    prompt, reply = spelt(dataset(CHATML), "\na")
    assert (prompt[-1], reply) == ("\n", ["\n", "a", "<|im_end|>"])


@pytest.mark.parametrize("ending", ["<|endoftext|>", "</s>", "<|im_end|>\n<|endoftext|>\n"])
def test_a_stop_token_s_spelling_is_neither_learnt_nor_expected(dataset, ending):
    ds = dataset(CHATML)
    assert spelt(ds, f" a{ending}")[1] == ["▁a", "<|im_end|>"]
    assert ds.request(examples(["q"], [f"a{ending}"])).examples.answers == ["a"]


def test_a_control_token_inside_an_answer_stays_text(dataset):
    assert spelt(dataset(CHATML), "</s>a")[1] == [*"</s>a", "<|im_end|>"]


def test_a_thought_is_learnt_where_the_template_has_a_place_for_it(dataset):
    expected = "<think>\nhm\n</think>\n\na<|im_end|>"
    assert "".join(spelt(dataset(QWEN_3), "a", "hm")[1]) == expected
    assert "".join(spelt(dataset(QWEN_3), "<think>hm</think>\na")[1]) == expected
    assert spelt(dataset(CHATML), "a", "hm")[1] == ["a", "<|im_end|>"]


def test_a_variable_reaches_the_template_and_a_misspelt_one_is_refused(dataset):
    prompt, reply = spelt(dataset(QWEN_3, template_variables={"enable_thinking": False}), "a", "hm")
    assert "".join(prompt).endswith("</think>\n\n")
    assert reply == ["a", "<|im_end|>"]
    with pytest.raises(ValueError, match="'thinking', which the chat template does not take"):
        spelt(dataset(QWEN_3, template_variables={"thinking": False}), "a")


def test_a_conversation_prints_the_prompt_s_date_and_not_today_s(dataset):
    ds = dataset("{{ strftime_now('%Y') }}" + CHATML)
    assert ds.prompt.template.startswith(ds.prompt.date[:4])
    old = dataclasses.replace(ds.prompt, date=datetime.date(1999, 1, 1).isoformat())
    assert chat.render(ds.loaded_tokenizer, old, [Turn("user", "q")]).startswith("1999")


@pytest.mark.parametrize("template", ["<s>{text}<|im_end|>", "{text}<|im_end|>"])
def test_a_written_prompt_has_one_bos(dataset, template):
    assert spelt(dataset(None, prompt_template=template), "a")[0].count("<s>") == 1


def test_a_long_conversation_is_refused_after_a_bounded_number_of_tokens(dataset, monkeypatch):
    ds, sizes = dataset(CHATML), []
    encode = ds.loaded_tokenizer.encode
    admission, turns = ds.admission, (Turn("user", "b" * 900), Turn("assistant", "c")) * 500
    monkeypatch.setattr(ds.loaded_tokenizer, "encode", lambda x: sizes.append(len(x)) or encode(x))
    each = dataclasses.replace(examples(["q"] * 500), earlier=[turns[: 2 * i] for i in range(500)])
    assert len(admission.admit(each, lambda message: None).examples) == 2
    assert sum(sizes) < 100_000
