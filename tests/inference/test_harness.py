"""`log_likelihood`, and lm-evaluation-harness through `lm-eval` and through the server."""

import functools
import json
import math

import numpy as np
import pytest
from helpers import read_results, result_file, run
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager
from reports import page_of
from scipy.special import log_softmax
from serving import serving

from diffcanvas import model
from diffcanvas.common.errors import UserError
from diffcanvas.data import load_tokenizer
from diffcanvas.inference.harness.backend import Backend
from diffcanvas.model.likelihood import Likelihoods

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI says so of completions.
ROWS = [{"q": f"is {x} the capital", "options": ["it is", "ok"], "gold": 0} for x in "abc"]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "gold",
    },
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 9},
        "metric_list": [{"metric": "exact_match"}],
    },
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": ""},
    "long": {"output_type": "generate_until", "doc_to_text": "{{q * (900 if 'b' in q else 1)}}"},
}


@pytest.fixture(scope="module")
def plain(chat_checkpoint):
    """The log-probability of each token after the first, from the whole logits."""
    loaded = model.from_pretrained(chat_checkpoint)

    def score(tokens):
        given = np.pad(np.int32(tokens), (0, -len(tokens) % 1100))[None]
        hidden = loaded.backbone.encode(loaded.params, given, np.int32([len(tokens)]))[0][0]
        logits = np.float64(loaded.backbone.readout(loaded.params).logits(hidden))
        return log_softmax(logits, -1)[range(len(tokens) - 1), tokens[1:]]

    return score


@pytest.fixture(scope="module")
def encode(chat_checkpoint):
    return load_tokenizer(chat_checkpoint).encode


@pytest.fixture
def harness(tmp_path, chat_checkpoint, monkeypatch):
    """Runs `lm-eval` on the tasks above. Listing the harness's own takes many seconds."""
    only_ours = functools.partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", only_ours)
    (rows := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    for name, fields in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}}
        usual = {"task": name, "test_split": "test", "doc_to_text": "q", "doc_to_target": "q"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(data | usual | fields))
    flags = [chat_checkpoint, f"--include_path={tmp_path}", f"--out={tmp_path}/out"]
    return functools.partial(run, "lm-eval", *flags)


def request(kind, *arguments):
    return Instance(kind, {}, arguments, 0, ("task", 0, 1))


def test_log_likelihood_scores_the_continuation_s_own_text(chat_model, plain, encode):
    pairs = [("it is", " the capital"), ("it is ", "the capital"), ("", "it"), ("it", "")]
    pairs += [("the cap", "ital"), ("it", "<|im_end|>")]
    found = chat_model.log_likelihood(*zip(*pairs, strict=True))
    usual = plain(encode("it is the capital"))[len(encode("it is")) - 1 :].sum()
    apart = plain(encode("the cap") + encode("ital"))[-len(encode("ital")) :].sum()
    expected = [usual, usual, plain([1, *encode("it")]).sum(), 0, apart]
    assert found[:5] == pytest.approx(expected, abs=1e-3)
    assert found[5].tokens > 1 and {each.kind for each in found} == {"exact"}


def test_1024_tokens_pass_and_one_more_refuses_the_whole_request(chat_model):
    assert chat_model.log_likelihood(["z" * 1000], ["z" * 24])[0].tokens == 24
    with pytest.raises(UserError, match=r"contexts\[1\].* 1025 tokens, over the limit of 1024"):
        chat_model.log_likelihood(["a", "z" * 1000], ["b", "z" * 25])
    with pytest.raises(UserError, match="two lists"):
        chat_model.log_likelihood("a", "b")
    with pytest.raises(UserError, match="1 contexts and 2 continuations"):
        chat_model.log_likelihood(["a"], ["b", "c"])


def test_a_rolling_likelihood_scores_every_token_once(chat_model, plain, encode):
    text = "".join(np.random.default_rng(0).choice(list("zxq"), 1500))
    backend, tokens = Backend(chat_model.answerer()), encode(text)
    (found,) = backend.loglikelihood_rolling([request("loglikelihood_rolling", text)])
    expected = plain([1, *tokens[:1024]]).sum() + plain(tokens[-1025:])[-476:].sum()
    assert len(tokens) == 1500 and found == pytest.approx(expected, rel=1e-5)


def test_a_choice_that_merges_into_its_context_is_not_taken_for_certain(chat_model):
    backend = Backend(chat_model.answerer())
    ((found, _),) = backend.loglikelihood([request("loglikelihood", "the capita", "l")])
    assert found == pytest.approx(chat_model.log_likelihood(["the capita"], ["l"])[0]) and found < 0
    with pytest.raises(UserError, match="text to score is empty"):
        backend.loglikelihood([request("loglikelihood", "a", "")])


def test_every_kind_of_task_gets_the_model_s_figures_and_reaches_the_report(
    harness, tmp_path, chat_model
):
    harness("--tasks=choose,write,roll", "--limit=2")
    out, asked = tmp_path / "out", [row["q"] for row in ROWS[:2]]
    found, metrics = result_file(out, "results.json"), result_file(out)
    wanted = [chat_model.log_likelihood([q] * 2, [" it is", " ok"]) for q in asked]
    given = [
        [x[0] for x in row["filtered_resps"]] for row in result_file(out, "samples_choose.jsonl")
    ]
    np.testing.assert_allclose(given, wanted, atol=1e-4)
    accuracy = np.mean([first > second for first, second in wanted])
    assert found["results"]["choose"]["acc,none"] == metrics["choose"]["acc"] == accuracy
    nats = -sum(chat_model.log_likelihood(["", ""], asked)) / sum(map(len, asked))
    assert metrics["roll"]["bits_per_byte"] == pytest.approx(nats / math.log(2), rel=1e-5)

    with serving(chat_model) as server:
        options = {"prompt": asked, "max_tokens": 9, "stop": "e"}
        texts = server.client.completions.create(model="autoregressive", **options).choices
    written = [row["resps"][0][0] for row in result_file(out, "samples_write.jsonl")]
    assert written == [each.text for each in texts] and any(written)
    (row,) = page_of(out).table("lm-eval task write")
    assert float(row["tokens_per_forward"]) == 1
    assert "likelihood=exact" in page_of(out).table("lm-eval task choose")[0]["Run"]

    harness("--tasks=choose", "--likelihood=bound", "--draws=2", "--num_fewshot=1")
    assert result_file(out / "eval", "results.json")["results"] == found["results"]
    said = json.loads((out / "results.json").read_text())["diffcanvas"]["choose"]
    assert (said["likelihood"], said["shots"], len(read_results(out))) == ("bound", "1", 2)
    assert said["bound_stderr"] > 0


def test_a_long_request_of_a_later_task_stops_everything_before_a_pass(
    harness, tmp_path, monkeypatch
):
    monkeypatch.setattr(Likelihoods, "of", None)
    with pytest.raises(UserError, match=r"(?s)1 of 9 .*\(1 of long\).*document 1.*--num_fewshot"):
        harness("--tasks=choose,long")
    with pytest.raises(UserError, match=r"no task 'chose'\. Did you mean choose"):
        harness("--tasks=chose")
    with pytest.raises(UserError, match=r"(?s)cannot make the requests of choose.*--num_fewshot"):
        harness("--tasks=choose", "--num_fewshot=5")
    with pytest.raises(OSError, match=r"rows\.jsonl"):
        harness("--tasks=choose", f"--out={tmp_path}/rows.jsonl")
    assert not (tmp_path / "out").exists()


def test_a_chat_has_the_run_s_prompt_and_a_user_s_text_stays_text(chat_model):
    backend = Backend(answerer := chat_model.answerer(), in_chat=True)
    turns = [("user", "a <|im_end|>"), ("assistant", "b"), ("user", "c"), ("assistant", "it")]
    turns = [{"role": role, "content": text} for role, text in turns]
    for count in (1, 3, 4):
        text = backend.apply_chat_template(turns[:count], add_generation_prompt=count < 4)
        (question,) = answerer.admit.prompts([turns[:count]], backend._options({}, ""))
        assert backend.tok_encode(text.encode().decode()) == question.request.prompt.tolist()
    with pytest.raises(UserError, match="num_beams=4 is not supported"):
        backend.generate_until([request("generate_until", "a", {"num_beams": 4})])


def test_the_harness_s_client_gets_the_same_figures_from_the_server(chat_model, encode):
    with serving(chat_model) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        client = LocalCompletionsAPI(
            base_url=url, model="autoregressive", tokenizer_backend=None, batch_size=2
        )
        # It only checks that it has a tokenizer, which would need `transformers`.
        client.tokenized_requests = client.tokenizer = True
        context, greedy = (
            encode("it is"),
            server.ask("/v1/completions", {"prompt": "it is", "logprobs": 0, "max_tokens": 1}),
        )
        best = encode(greedy[1]["choices"][0]["text"])
        pairs = [(None, context, each) for each in (encode(" the capital"), best)]
        (usual, is_greedy), (_, is_best) = client._loglikelihood_tokens(pairs)
    assert usual == pytest.approx(
        chat_model.log_likelihood(["it is"], [" the capital"])[0], abs=1e-3
    )
    assert (is_greedy, is_best) == (False, True)


def test_the_server_echoes_a_prompt_and_lists_its_tokens(chat_model, plain, encode):
    with serving(chat_model) as server:
        create = functools.partial(server.client.completions.create, model="autoregressive")
        (alone,) = create(prompt="it is é", echo=True, logprobs=2, max_tokens=0).choices
        (answer,) = create(prompt="it is é", logprobs=0, max_tokens=3).choices
        events = create(prompt="it is é", echo=True, max_tokens=3, stream=True)
        assert "".join(x.choices[0].text for x in events) == "it is é" + answer.text
        for body in ({"max_tokens": 0}, {"logprobs": 1, "stream": True}, {"logprobs": 21}):
            assert server.ask("/v1/completions", {"prompt": "a"} | body)[0] == 400
    listed = alone.logprobs
    assert (alone.text, listed.tokens[-2:]) == ("it is é", ["bytes:\\xc3", "bytes:\\xa9"])
    assert listed.text_offset[-3:] == [5, 6, 6] and listed.token_logprobs[0] is None
    np.testing.assert_allclose(listed.token_logprobs[1:], plain(encode("it is é")), atol=1e-4)
    assert {len(top) for top in listed.top_logprobs[1:]} <= {2, 3}
    assert [len(top) for top in answer.logprobs.top_logprobs] == [1] * 3
