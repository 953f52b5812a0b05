"""`serve`, driven by the real `openai` client, and `chat`."""

import concurrent.futures
import contextlib
import io
import json
import random
import re
import signal
import socket
import time

import openai
import psutil
import pydantic
import pytest
from helpers import copy_fixtures, puzzles, run, spawn, wait_for
from serving import HI, Served, serving

import diffcanvas
from diffcanvas.data.tokenizing.tokenizer_json import JsonTokenizer
from diffcanvas.inference.chat import Chat
from diffcanvas.model.engine.engine import Engine

CHAT = "/v1/chat/completions"
ENDLESS = {"max_tokens": 1024, "ignore_eos": True}


@pytest.fixture
def served(chat_model):
    with serving(chat_model) as server:
        yield server


@pytest.fixture
def slowed(monkeypatch):
    """An `ENDLESS` answer then takes longer than a test."""
    step = Engine.step
    monkeypatch.setattr(
        Engine, "step", lambda engine, params, _: time.sleep(1) or step(engine, params)
    )


def streamed(chunks):
    choices = [choice for chunk in chunks for choice in chunk.choices]
    texts = [
        choice.delta.content if hasattr(choice, "delta") else choice.text for choice in choices
    ]
    return "".join(texts), [choice.finish_reason for choice in choices]


def test_sixteen_clients_at_once_get_the_answers_of_generate(chat_model, served):
    prompts = [f"Question {i}{'?' * 5 * i}" for i in range(16)]
    assert [each.id for each in served.client.models.list()] == chat_model.evaluators
    for name in chat_model.evaluators:

        def ask(i, name=name):
            reply = served.chat(name, [{"role": "user", "content": prompts[i]}], stream=i % 2 == 1)
            return streamed(reply)[0] if i % 2 else reply.choices[0].message.content

        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            assert list(pool.map(ask, range(16))) == chat_model.generate(prompts, evaluator=name)


def test_a_stream_has_its_role_with_its_first_text_and_its_usage_at_the_end(served):
    whole = served.chat("autoregressive", max_completion_tokens=12)
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (12, "length")
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 12
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    options = {"stream_options": {"include_usage": True}, "stop": None, "max_tokens": 12}
    idle = {"repetition_penalty": 1.0, "logprobs": False, "tools": []}
    first, *_, last = chunks = list(
        served.chat("autoregressive", parts, stream=True, extra_body=idle, **options)
    )
    text, reasons = streamed(chunks)
    assert (text, reasons[-1], set(reasons[:-1]) <= {None}) == (
        whole.choices[0].message.content,
        "length",
        True,
    )
    assert first.choices[0].delta.role == "assistant" and first.choices[0].delta.content
    assert (last.choices, last.usage) == ([], whole.usage)

    stop = text[6:8]
    cut = streamed(served.chat("autoregressive", stream=True, stop=stop))
    assert (cut[0], cut[1][-1]) == (text[: text.index(stop)], "stop")


def test_n_gives_different_draws_and_only_a_seed_repeats_them(chat_model, served):
    def draws(**options):
        return [
            x.message.content
            for x in served.chat("autoregressive", n=3, temperature=2, **options).choices
        ]

    assert draws(seed=5) == chat_model.generate(
        ["Hi"] * 3, evaluator="autoregressive", temperature=2, seed=5
    )
    assert len({*draws(), *draws()}) == 6


def test_completions_continue_plain_text_or_token_ids(chat_model, served):
    def complete(prompt, **options):
        return served.client.completions.create(model="autoregressive", prompt=prompt, **options)

    tokens = chat_model.sampling().ds.loaded_tokenizer.encode("it is")
    both = complete(["Oslo", "it is"], n=2)
    texts = [choice.text for choice in both.choices]
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
    assert texts[0] == texts[1] != texts[2] == streamed(complete("it is", stream=True))[0]
    assert (complete(tokens).choices[0].text, complete([tokens]).usage.prompt_tokens) == (
        texts[2],
        len(tokens),
    )
    assert complete([5] * 1024, max_tokens=1).usage.prompt_tokens == 1024


def test_the_client_parses_a_structured_answer(chat_model, served):
    class Verdict(pydantic.BaseModel):
        ok: bool

    for name in chat_model.evaluators:
        reply = served.client.chat.completions.parse(
            model=name, messages=HI, response_format=Verdict
        )
        assert isinstance(reply.choices[0].message.parsed, Verdict)
    free = served.chat(name, response_format={"type": "json_object"})
    assert free.choices[0].message.content.startswith("{")


def schema(value):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}
    }


BAD = [
    ({"messages": [{"role": "user", "content": "x" * 1025}]}, 400, "never cut"),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "tool", "content": "x"}]}, 400, "messages.0.role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content.0.type"),
    ({"messages": [{"role": "assistant", "content": "x"}]}, 400, "the user's turn"),
    ({"model": "gpt-4"}, 404, "Choose among"),
    ({"frequency_penalty": 0.5}, 400, "frequency_penalty is not supported"),
    ({"logprobs": 0}, 400, "logprobs is not supported"),
    ({"temprature": 1}, 400, "temprature is not supported"),
    ({"temperature": "1"}, 400, "temperature"),
    ({"max_tokens": 1025}, 400, "at most 1,024"),
    ({"max_tokens": 3, "max_completion_tokens": 4}, 400, "differ"),
    ({"n": 33}, 400, "the limit is 32"),
    ({"stop": ""}, 400, "stop"),
    (schema({"not": {}}), 400, "cannot be followed"),
    ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
    (b'{"messages": [', 400, "not JSON"),
    (b"[" * 100_000, 400, "not JSON"),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not JSON"),
    (b"[]", 400, "The body"),
]


def with_messages(body):
    return body if isinstance(body, bytes) else {"messages": HI} | body


def test_a_bad_request_gets_an_error_in_openai_s_form(served):
    for body, status, message in BAD:
        found, reply = served.ask(CHAT, with_messages(body))
        assert (found, set(reply["error"])) == (status, {"message", "type", "param", "code"}), reply
        assert message in reply["error"]["message"]
    with pytest.raises(openai.BadRequestError) as refusal:
        served.client.completions.create(model="autoregressive", prompt=[5] * 1025, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    assert served.ask("/v1/completions", {"prompt": [10**6]})[0] == 400
    assert served.ask(CHAT, b"", **{"Content-Length": str(2**30)})[0] == 413
    assert served.ask("/v1/embeddings", {})[0] == 404
    assert served.answers() == 0


def test_a_web_page_cannot_use_a_server_that_has_no_key(served):
    assert served.ask(CHAT, {"messages": HI}, **{"Content-Type": "text/plain"})[0] == 415
    assert served.ask("/v1/models", Host="rebound.example:8000")[0] == 403
    assert served.ask("/v1/models", Host="[::1]:8000")[0] == 200


def test_a_key_guards_all_but_the_health_check_and_another_address_needs_one(chat_model):
    with serving(chat_model, key="secret") as server:
        assert server.client.models.retrieve("autoregressive").id == "autoregressive"
        assert server.ask("/health")[0] == 200
        for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer é"}):
            assert server.ask(CHAT, {"messages": HI}, **headers)[0] == 401
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(ValueError, match="needs a key"):
            run("serve", "nowhere", f"--host={host}")


@pytest.mark.usefixtures("slowed")
@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_429_until_its_client_leaves(served, stream):
    connection = served.send(CHAT, {"messages": HI, "n": 32, "stream": stream} | ENDLESS)
    wait_for(lambda: served.answers() == 32)
    with pytest.raises(openai.RateLimitError):
        served.chat("autoregressive")
    connection.close()
    wait_for(lambda: served.answers() == 0)


def test_a_failure_on_the_device_ends_its_requests_and_not_the_server(served, monkeypatch):
    expected = served.chat("autoregressive").choices
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "_denoise", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="division by zero"):
            served.chat("autoregressive")
        with pytest.raises(openai.APIError, match="division by zero"):
            list(served.chat("autoregressive", stream=True))
    assert served.chat("autoregressive").choices == expected


def test_a_sudoku_run_takes_a_puzzle_at_both_endpoints(tmp_path):
    overrides = {"samplers": ["Margin(steps=2)", "Search(steps=2)"], "eval_ds.batch_size": 1}
    loaded = diffcanvas.load(copy_fixtures(tmp_path) / "format_2/sudoku", overrides=overrides)
    puzzle, name = puzzles(1)[0][0].replace("0", "."), "margin_steps2"
    (expected,), turn = loaded.generate([puzzle]), {"role": "user", "content": puzzle}
    with serving(loaded) as server:
        reply = server.client.completions.create(model=name, prompt=puzzle).choices[0]
        assert (reply.text, reply.finish_reason, len(expected)) == (expected, "stop", 81)
        assert streamed(server.chat(name, [turn], stream=True)) == (expected, ["stop"])
        for body, message in [
            ({"messages": HI}, "puzzle"),
            ({"messages": [turn, turn]}, "one problem"),
            ({"messages": [turn], "skeleton": [3]}, "takes no skeleton"),
            ({"messages": [turn], "model": "search_steps2", "temperature": 1}, "no temperature"),
        ]:
            status, reply = server.ask(CHAT, body)
            assert status == 400 and message in reply["error"]["message"]


@contextlib.contextmanager
def command(checkpoint, *flags):
    with spawn("serve", checkpoint, "--port=0", *flags) as process:
        try:
            line = next(line for line in process.stdout if "Serving" in line or "Error" in line)
            yield process, Served(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1]))
        finally:
            process.kill()


def test_sigterm_finishes_what_is_running(chat_checkpoint):
    with command(chat_checkpoint, "--cfg.eval_ds.batch_size=1") as (process, server):
        chunks = server.chat("autoregressive", n=3, stream=True, extra_body=ENDLESS)
        next(chunks)
        process.send_signal(signal.SIGTERM)
        assert streamed(chunks)[1].count("length") == 3
        assert (process.wait(60), process.stdout.read()) == (0, "")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", server.port))


@pytest.mark.slow
def test_5000_mixed_requests_leave_memory_flat_and_no_slot_lost(chat_checkpoint):
    names = ["confidence", "autoregressive", "speculative"]
    flags = [f"--sampler={name}" for name in names] + ["--max_queue=32", "--max_tokens=16"]
    kinds = [{}, {"temperature": 1, "n": 2}, {"stop": "a"}, {"skeleton": ["a", 4, "b"]}]
    kinds += [schema({"type": "integer", "maximum": i}) for i in range(4)]

    def one(seed):
        rng = random.Random(seed)
        messages = [{"role": "user", "content": f"Number {seed}{'!' * rng.randrange(200)}"}]
        body = {"model": rng.choice(names), "messages": messages, "stream": rng.random() < 0.5}
        if seed % 20 == 0:
            bad, status, _ = rng.choice(BAD)
            return server.ask(CHAT, with_messages(bad))[0] == status
        with contextlib.closing(
            server.send(CHAT, body | (rng.choice(kinds) if seed % 10 else ENDLESS))
        ) as connection:
            if seed % 10 == 0:
                return not time.sleep(rng.random() / 20)
            response = connection.getresponse()
            return response.status == 200 and b'"error"' not in response.read()

    with command(chat_checkpoint, *flags) as (process, server):
        memory, expected = [], [server.chat(name).choices for name in names]
        with concurrent.futures.ThreadPoolExecutor(12) as pool:
            for start in range(0, 5000, 1000):
                assert all(pool.map(one, range(start, start + 1000)))
                memory.append(psutil.Process(process.pid).memory_info().rss / 2**20)
        print("MiB after each thousand:", *map(round, memory))
        wait_for(lambda: server.answers() == 0)
        assert [server.chat(name).choices for name in names] == expected
        assert len(server.chat(names[0], n=32).choices) == 32
        assert memory[-1] - memory[1] < 10


def test_chat_keeps_its_turns_until_they_are_cleared(chat_model, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nAnd then?\n/clear\nHi\n/exit\nUnread\n"))
    monkeypatch.setattr("diffcanvas.inference.chat._harmless", json.dumps)
    Chat(chat_model.answerer(), "Be brief.", lambda: None).run()
    first, second, again = map(json.loads, capsys.readouterr().out.splitlines())
    turns = zip(
        ("system", "user", "assistant", "user"),
        ("Be brief.", "Hi", first, "And then?"),
        strict=True,
    )
    turns = [{"role": role, "content": text} for role, text in turns]
    assert [first, second] == chat_model.generate([turns[:2], turns]) and again == first


def test_a_terminal_shows_every_pass_and_no_control_character_of_the_model_s(
    chat_model, monkeypatch, capsys
):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    frames, frame = [], Chat._frame
    monkeypatch.setattr(Chat, "_frame", lambda *args: frames.append(frame(*args)) or frames[-1])
    Chat(chat_model.answerer(), None, lambda: None).run()
    shown, passes = capsys.readouterr().out, chat_model.trace("Hi")
    assert len(frames) == len(passes) and f"20 tokens in {len(passes)} passes" in shown
    assert {"dim", "bold green"} <= {span.style for each in frames for span in each.spans}

    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    monkeypatch.setattr(
        JsonTokenizer, "decode", lambda self, tokens: "\x1b]0;title\a" * len(tokens)
    )
    Chat(chat_model.answerer(), None, lambda: None).run()
    shown = capsys.readouterr().out
    assert r"\x1b]0;title\x07" in shown and "\x1b]" not in shown
