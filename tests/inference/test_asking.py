"""The options of `generate`, under each of the three rules."""

import itertools
import json
import random

import jax
import jsonschema
import numpy as np
import pytest
import tiny_chat
import tokenizers
from helpers import compilations, small_config, tokens
from hypothesis import given
from hypothesis import strategies as st

import diffcanvas
from diffcanvas import model
from diffcanvas.data import load_tokenizer
from diffcanvas.data.tokenizing import chat
from diffcanvas.data.tokenizing.replies import Replies
from diffcanvas.inference.asking.options import Options
from diffcanvas.inference.asking.question import Question
from diffcanvas.inference.asking.schema import Schemas
from diffcanvas.inference.asking.skeleton import Skeleton
from diffcanvas.model.engine.causal_slots import CausalDecoder
from diffcanvas.model.engine.drafting import Drafting
from diffcanvas.model.engine.driver import Driver
from diffcanvas.model.engine.requests import Completion, Request
from diffcanvas.model.engine.slots import Decoder

RULES = DIFFUSION, PLAIN, DRAFTED = (
    "confidence_threshold0_5_trial0_2",
    "autoregressive",
    "speculative_threshold0",
)
PROMPTS = ["Hi", "What is the capital?", "x" * 300]
PERSON = {
    "type": "object",
    "properties": {"name": {"enum": ["Oslo", "<|im_end|>", "e\u0301"]}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}


def answers(run, evaluator, prompts, **options):
    answerer = run.answerer(evaluator)
    return answerer.answer(answerer.admit.prompts(prompts, Options(**options)))


@pytest.fixture(scope="module")
def replies(chat_checkpoint):
    tokenizer = load_tokenizer(chat_checkpoint)
    return Replies(tokenizer, chat.prompt_for(tokenizer))


def test_a_checkpoint_answers_with_its_greedy_text(chat_model, chat_checkpoint):
    base, tokenizer = model.from_pretrained(chat_checkpoint), load_tokenizer(chat_checkpoint)
    text = tokenizer.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    start, text = len(text), np.pad(text, (0, 20))
    for i in range(start, len(text)):
        text[i] = base.next_token_logits(text[None], prompt_length=[len(text)])[0, i - 1].argmax()
    for rule in (PLAIN, DRAFTED):
        assert chat_model.generate(PROMPTS, evaluator=rule)[0] == tokenizer.decode(
            text[start:].tolist()
        )


@pytest.mark.parametrize("rule", RULES)
def test_no_option_and_no_prompt_compiles_anything_after_the_first_call(chat_model, rule):
    (greedy, *_), seen = chat_model.generate(PROMPTS, evaluator=rule), set()
    options = [
        {"max_tokens": 900, "stop": greedy[5]},
        {"skeleton": ["a", 2]},
        {"json_schema": PERSON},
    ]
    options += [{"temperature": 1.5, "seed": 1}, {"temperature": 1.5, "seed": 2}, {"top_p": 0.99}]
    with compilations() as events:
        for each in options:
            seen.add(chat_model.generate(["Hi", "y" * 900][: len(each)], evaluator=rule, **each)[0])
        for same in ({"temperature": 0}, {"temperature": 1e-6}, {"top_p": 0}):
            assert chat_model.generate(["Hi"], evaluator=rule, **same) == [greedy]
    assert (events, len(seen - {greedy})) == ([], len(options))
    assert greedy[: greedy.index(greedy[5])] in seen


def test_copies_of_a_prompt_get_their_own_draws_and_a_seed_repeats_them(chat_model):
    plain, drafted = (
        chat_model.generate(["Hi"] * 4, evaluator=rule, temperature=1.5, top_p=0.95, seed=7)
        for rule in (PLAIN, DRAFTED)
    )
    assert plain == drafted
    assert len(set(plain)) == 4


def test_an_answer_beyond_the_reserved_room_gets_a_larger_engine(chat_model, monkeypatch):
    answerer = chat_model.answerer(PLAIN)
    for name in ("decoder", "_driver"):
        monkeypatch.setattr(answerer, name, getattr(answerer, name))
    (answer,) = answers(chat_model, PLAIN, ["Hi"], max_tokens=1030, ignore_eos=True)
    assert (answer.tokens, answer.finish_reason) == (1030, "length")


@pytest.mark.parametrize("rule", RULES)
def test_a_skeleton_s_text_stays_and_its_gaps_keep_their_size(chat_model, replies, rule):
    parts = [
        '{"name": "',
        3,
        '", "ok": <|im_end|> and a text that is longer than a canvas ',
        9,
        "}",
    ]
    fixed = sum(len(replies.encode_part(text)) for text in parts[::2])
    for answer in answers(chat_model, rule, PROMPTS, skeleton=parts, temperature=1, max_tokens=99):
        first, found, second = answer.text.removeprefix(parts[0]).partition(parts[2])
        assert answer.text == f"{parts[0]}{first}{found}{second[:-1]}}}" and found
        assert fixed < answer.tokens <= fixed + 12 and answer.finish_reason == "stop"


def test_only_diffusion_sees_the_text_after_a_gap(chat_model):
    def beliefs(rule):
        traces = (chat_model.trace("Hi", evaluator=rule, skeleton=[1, x]) for x in ("qrs", "XYZ"))
        return {passes[0]["confidence"][0] for passes in traces}

    assert (len(beliefs(DIFFUSION)), len(beliefs(PLAIN))) == (2, 1)


@pytest.mark.parametrize(
    ("parts", "wanted", "expected"),
    [
        (['"', 9, '"}'], '"Oslo", "ok"', '"Oslo"}'),  # One token overshoots the quote.
        ([30, " is the end."], "it is a town that is the capital", "it is a town that is the end."),
        ([20, "the end"], "bathe endless", "bathe endlessthe end"),
        ([9, "!", 9], "ab", "ab!"),  # The model would stop, so both gaps end.
        ([1, 1, "", "!"], "xyz", "xy!"),
        ([5, "!"], "東京", "東!"),  # Each takes three tokens.
        ([40, "です。"], "東京です。はい", "東京です。"),
        ([9, '"'], r'a\"b"c', r'a\"b"'),
    ],
)
def test_a_gap_ends_where_the_model_begins_the_next_text(replies, parts, wanted, expected):
    guide, written = Skeleton(parts, replies).guide(), []
    for token in [*replies.encode_part(wanted), *[replies.end] * 40]:
        if guide.forced() is None and guide.push(token):
            written.append(token)
            continue
        guide.overrule(token)
        written.append(guide.forced())
        assert guide.push(written[-1])
    assert replies.spell(written[: written.index(replies.end)]) == expected


@pytest.mark.parametrize("rule", RULES)
def test_a_last_assistant_turn_is_continued(chat_model, chat_checkpoint, rule):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "it is "}]
    whole = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nit is "
    answerer = chat_model.answerer(rule)
    plain = answerer.admit.texts([load_tokenizer(chat_checkpoint).encode(whole)], Options())
    assert chat_model.generate([turns], evaluator=rule) == [answerer.answer(plain)[0].text]


def random_schema(rng, depth=0):
    kind = rng.choice(
        ["string", "integer", "number", "boolean", "enum"]
        + ["object", "array", "anyOf"] * (3 - depth)
    )
    inner = [
        random_schema(rng, depth + 1)
        for _ in range(rng.randint(1, 3))
        if kind in ("object", "array", "anyOf")
    ]
    low, names = (
        rng.randint(-50, 50),
        rng.sample(["name", "é", 'a"b', "items", "<think>"], len(inner)),
    )
    return {
        "string": {
            "type": "string",
            **rng.choice([{"maxLength": 4}, {"pattern": "^[a-c]{2}$"}, {"format": "date"}]),
        },
        "integer": {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 300)},
        "number": {"type": ["number", "null"], "exclusiveMinimum": low, "maximum": low + 2.5},
        "boolean": {"type": "boolean"},
        "enum": {"enum": rng.sample([1, 12, "Oslo", "O", None, [1], {"ok": True}, "\n"], 3)},
        "array": {"type": "array", "items": inner and inner[0], "minItems": low % 2, "maxItems": 2},
        "anyOf": {"anyOf": inner},
        "object": {
            "type": "object",
            "properties": dict(zip(names, inner, strict=True)),
            "required": names[low % 2 :],
            "additionalProperties": False,
        },
    }[kind]


@pytest.mark.parametrize("count", [15, pytest.param(200, marks=pytest.mark.slow)])
def test_every_answer_to_a_random_schema_is_valid_or_too_long(chat_model, count):
    reasons = []
    for seed in range(count):
        schema = random_schema(random.Random(seed))
        options = {"json_schema": schema, "max_tokens": 60, "temperature": seed % 2, "seed": seed}
        found = {rule: answers(chat_model, rule, PROMPTS[:2], **options) for rule in RULES}
        assert found[DRAFTED] == found[PLAIN]
        for answer in found[DIFFUSION] + found[PLAIN]:
            reasons.append(answer.finish_reason)
            if answer.finish_reason == "stop":
                jsonschema.validate(json.loads(answer.text), schema)
            else:
                assert answer.tokens == 60
    assert reasons.count("stop") > 0.7 * len(reasons)


def test_drafts_under_a_schema_save_passes(chat_model):
    schema = {"const": {"name": "a long text that leaves the model no choice"}}
    passes = {
        x: chat_model.trace("Hi", evaluator=x, json_schema=schema, max_tokens=99) for x in RULES
    }
    assert {json.loads(each[-1]["text"])["name"][:6] for each in passes.values()} == {"a long"}
    assert 3 * max(len(passes[DRAFTED]), len(passes[DIFFUSION])) < len(passes[PLAIN])


def test_drafts_that_come_and_go_under_a_schema_leave_the_text_as_it_is(
    chat_checkpoint, chat_model, monkeypatch
):
    switch = itertools.cycle([True, True, False, False, False])
    monkeypatch.setattr(Drafting, "add", lambda self, *_: setattr(self, "is_on", next(switch)))
    monkeypatch.setattr(Drafting, "passes", 1)
    overrides = {"samplers": "Speculative(threshold=0)", "eval_ds.batch_size": 1}
    loaded = diffcanvas.load(chat_checkpoint, overrides=overrides)
    options = {"json_schema": PERSON, "max_tokens": 60}
    found = loaded.generate(["a", "b"], **options)
    assert found == chat_model.generate(["a", "b"], evaluator=PLAIN, **options)


@pytest.mark.parametrize(
    ("sampler", "noise"),
    [
        (model.EntropyBound(steps=3), model.UniformNoise()),
        (model.Speculative(span=5), model.UniformNoise()),
        pytest.param(model.DDIM(steps=3), model.UniformNoise(), marks=pytest.mark.slow),
        pytest.param(
            model.Margin(steps=2), model.MaskingNoise(mask_token=0), marks=pytest.mark.slow
        ),
        pytest.param(
            model.EntropyBound(steps=3), model.MaskingNoise(mask_token=0), marks=pytest.mark.slow
        ),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_model_that_was_never_a_decoder_follows_guides_too(
    chat_checkpoint, replies, sampler, noise
):
    tokenizer = load_tokenizer(chat_checkpoint)
    backbone = model.Gemma(
        config=small_config(num_embed=len(tokenizer.pieces), attention_types="G")
    )
    decoder = (CausalDecoder if isinstance(sampler, model.Speculative) else Decoder)(
        backbone=backbone,
        noise=noise,
        sampler=sampler,
        canvas_size=8,
        num_canvases=8,
        stop_tokens=replies.stop_tokens,
        steerable=True,
    )
    driver = Driver.ready(decoder, jax.jit(backbone.init)(jax.random.key(0)), slots=2, buckets=[8])
    guides = (
        Schemas(tokenizer, replies, backbone.vocab_size).guide(PERSON),
        Skeleton(["it", 7, "…!", 2], replies).guide,
    )
    for temperature in (None, 0, 1):
        asked = [Request(tokens(0, 5), guide=guide, temperature=temperature) for guide in guides]
        person, filled = (replies.spell(done.tokens) for done in driver.generate(asked))
        jsonschema.validate(json.loads(person), PERSON)
        assert filled.startswith("it") and "…!" in filled


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_p": 1.5}, "top_p must be"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"max_tokens": 10**6}, "at most 32,768"),
        ({"stop": [""]}, "none may be empty"),
        ({"skeleton": "abc"}, "a list of texts and gaps"),
        ({"skeleton": ["\ud83d", 1]}, "half of a character"),
        ({"skeleton": ["a", 0]}, "from 1, not 0"),
        ({"skeleton": ["a", 9], "max_tokens": 5}, "has 10 tokens with its gaps"),
        ({"skeleton": [3], "json_schema": {}}, "either"),
        ({"json_schema": {}, "stop": "}"}, "neither stop"),
        ({"json_schema": "{}"}, "is a dict"),
        ({"json_schema": {"const": {1, 2}}}, "not JSON"),
        ({"json_schema": {"title": "x" * 70_000}}, "over the limit of 65536"),
        ({"json_schema": {"$ref": "#"}}, "no text can satisfy it"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be followed"),
        ({"json_schema": {"x-guidance": {"lenient": True}, "uniqueItems": True}}, "uniqueItems"),
        (
            {"json_schema": {"type": "string", "pattern": "^((a{100}){100}){100}$"}},
            "cannot be followed",
        ),
    ],
)
def test_a_bad_option_is_named(chat_model, options, message):
    with pytest.raises(ValueError, match=message):
        chat_model.generate(["Hi"], **options)


def test_a_user_s_text_never_becomes_a_control_token(chat_model):
    admit, text = chat_model.answerer().admit, "a".join(tiny_chat.CONTROLS)
    turns = [{"role": role, "content": text} for role in ("system", "user", "assistant")]
    (in_chat,), (plain,) = admit.prompts([turns], Options()), admit.texts([text], Options())
    assert [token for token in in_chat.request.prompt if token < 2] == [0, 1, 0, 1, 0]
    assert plain.request.prompt.min() >= 2


def test_the_limit_counts_a_last_assistant_turn(chat_model):
    def admit(size):
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "x" * size}]
        return len(chat_model.answerer().admit.prompts([turns], Options())[0].request.prompt)

    size = 1025 - admit(1)
    assert admit(size) == 1024
    with pytest.raises(ValueError, match="the prompt has 1025 tokens"):
        admit(size + 1)


def test_one_bad_byte_spoils_no_other_character(tmp_path):
    vocab = {x: i for i, x in enumerate(["</s>", "▁", *(f"<0x{n:02X}>" for n in range(256))])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    inner.add_special_tokens(["</s>"])
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    replies, written = Replies(tokenizer, chat.prompt_for(tokenizer)), tokenizer.encode("東京都")
    assert replies.spell([*written[:-1], 0]) == "東京\N{REPLACEMENT CHARACTER}"
    assert replies.spell(written[6:], after=written[1:6]) == "都"


PIECES = st.sampled_from(["a", " ", "\n", "é", "🙂", "<", "ST", "OP", "it is"])


@given(st.lists(PIECES), st.lists(PIECES), st.booleans())
def test_text_that_has_streamed_never_changes(replies, thought, answer, thinks):
    text = ("<think>{}</think>" if thinks else "{}").format("".join(thought)) + "".join(answer)
    question = Question(
        request=Request([]),
        decode=replies.decode,
        decode_unfinished=replies.decode_unfinished,
        stop=["STOP", "\n\n"],
        is_complete=lambda text: False,
    )
    written = replies.encode_part(text)
    final = question.answer(Completion(0, tokens=written))
    assert "STOP" not in final.text
    for size in range(len(written)):
        early = question.so_far(Completion(0, tokens=written[:size]))
        assert final.text.startswith(early.text)
        assert (final.thought or "").startswith(early.thought or "")
