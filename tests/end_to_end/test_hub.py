"""The Hub's own client, against a small Hub on 127.0.0.1."""

import hashlib
import http.server
import json
import shutil
import threading
import types

import huggingface_hub.constants
import numpy as np
import pytest
from helpers import DECODERS, REFERENCE, opened, record_of, run, start_without_training, trainer_of

from diffcanvas import model
from diffcanvas.common import phases
from diffcanvas.common.errors import UserError
from diffcanvas.common.storage import hub
from diffcanvas.model.checkpoints.export import write_hub_folder
from diffcanvas.training.cfg import building, files

FIRST, SECOND = "a" * 40, "b" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        state, path = self.server.state, self.path.partition("?")[0]
        commit = next((each for each in state.commits if each in path), state.main)
        folder = state.commits[commit]
        if state.fault and state.fault[0] in path:
            if state.fault[1] is not None:
                self.reply(b"", state.fault[1], {"X-Error-Code": state.fault[2]})
        elif "/tree/" in path:
            files = [(each.name, each.stat().st_size) for each in folder.iterdir()]
            listed = [{"type": "file", "path": n, "size": size, "oid": n} for n, size in files]
            self.reply(json.dumps(listed).encode())
        elif path.startswith("/api/"):
            self.reply(json.dumps({"id": "owner/name", "sha": commit}).encode())
        else:
            body = (folder / path.rpartition("/")[2]).read_bytes()
            self.reply(body, 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()})

    do_HEAD = do_GET

    def do_CONNECT(self):
        self.reply(b"", 407)

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *args):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.state = types.SimpleNamespace(
            commits={FIRST: REFERENCE}, main=FIRST, fault=None, url=url
        )
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # Between the client's retries.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.state
        server.shutdown()
        huggingface_hub.close_session()


def test_a_plan_fetches_a_decoder_s_config_and_none_of_its_weights(site, tmp_path):
    site.commits[FIRST] = DECODERS / "llama"
    shapes = [
        building.for_planning(files.load("adapt", {"aux.checkpoint": str(source)})).weight_shapes
        for source in ("owner/name", DECODERS / "llama")
    ]
    assert (shapes[0].trained, shapes[0].frozen) == (shapes[1].trained, shapes[1].frozen)
    assert [path.name for path in tmp_path.glob("hub/*/snapshots/*/*")] == ["config.json"]


@pytest.mark.parametrize("command", [["train"], ["predict", "--step=0", "q.txt"]])
def test_a_tied_model_too_large_for_a_cpu_is_refused_before_its_download(site, tmp_path, command):
    site.commits[FIRST] = base = shutil.copytree(DECODERS / "qwen3", tmp_path / "base")
    config = json.loads((base / "config.json").read_text()) | {"vocab_size": 10**9}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="16 billion weights"):
        run(
            *command,
            "--cfg=adapt",
            "--cfg.aux.checkpoint=owner/name",
            f"--cfg.workdir={tmp_path}/a",
        )
    assert [path.name for path in tmp_path.glob("hub/*/snapshots/*/*")] == ["config.json"]


def test_a_download_counts_its_bytes_and_skips_mistral_s_second_copy(site, tmp_path, monkeypatch):
    site.commits[FIRST] = shutil.copytree(DECODERS / "mistral", tmp_path / "base")
    shutil.copy(tmp_path / "base/model.safetensors", tmp_path / "base/consolidated.safetensors")
    ended = []
    monkeypatch.setattr(phases._display, "open", lambda phase: None)
    monkeypatch.setattr(phases._display, "close", ended.append)
    files = sorted(model.Pretrained("owner/name").folder.iterdir())
    assert [path.name for path in files] == ["config.json", "model.safetensors"]
    assert ended[-1].done == ended[-1].total == files[1].stat().length


@pytest.mark.parametrize("inner", ["", "/train-*", "/train-0.jsonl", "/**/*.jsonl"])
def test_a_dataset_on_the_hub_converts(site, tmp_path, capsys, inner):
    (folder := tmp_path / "set").mkdir()
    (folder / "train-0.jsonl").write_text('{"prompt": "a", "response": "b"}')
    (folder / "README.md").write_text("About")
    site.commits[SECOND] = folder
    run("convert", f"hf://datasets/owner/name@{SECOND}{inner}", f"--out={tmp_path}/out")
    assert "prompt: 'a'" in capsys.readouterr().out
    fetched = {path.name for path in tmp_path.glob("hub/datasets--owner--name/snapshots/*/*")}
    assert fetched == {"train-0.jsonl", *["README.md"] * (not inner)}
    with pytest.raises(UserError, match=r"name/test\.csv has no files"):
        run("convert", "hf://datasets/owner/name/test.csv", f"--out={tmp_path}/other")


def test_a_run_keeps_the_revision_that_it_began_with(site, tmp_path, reference, sums_data):
    flags = ["--cfg=text", "--cfg.aux.checkpoint=owner/name", "--cfg.aux.tokenizer=cells"]
    flags += [f"--cfg.workdir={tmp_path}/run", f"--cfg.aux.data={sums_data}"]
    # If these were left to the job, `train` would build from the record.
    flags += ["--cfg.aux.num_canvases=4", "--cfg.model.backbone.dtype=float32"]
    start_without_training(*flags)
    assert record_of(tmp_path / "run").revision == FIRST

    table = np.asarray(reference.params["embedder"]["input_embedding"])
    changed = reference.params | {"embedder": {"input_embedding": table + 1}}
    write_hub_folder(tmp_path / "new", reference.backbone.config, changed)
    config = json.loads((REFERENCE / "config.json").read_text())
    config["text_config"]["sliding_window"] += 1
    (tmp_path / "new/config.json").write_text(json.dumps(config))
    site.commits[SECOND], site.main = tmp_path / "new", SECOND
    shutil.rmtree(tmp_path / "hub")  # As on a new machine.

    latest = trainer_of(*flags, "--cfg.num_train_steps=1")
    assert latest.model.pretrained.revision == SECOND
    assert latest.model.backbone.config != reference.backbone.config
    pinned = opened(tmp_path / "run")
    assert pinned.parts.model.backbone.config == reference.backbone.config
    weights = pinned.weights
    with pytest.raises(UserError, match=r"base.config.sliding_window_size: 16 -> 17"):
        latest.train()  # As `kauldron.main`, which builds the config with no regard to the run.
    np.testing.assert_array_equal(weights["embedder"]["input_embedding"], table)
    assert model.Pretrained(f"owner/name@{FIRST}").config == reference.backbone.config


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("/resolve/", 403, "GatedRepo"), "gated. Accept its licence"),
        (("/api/", 404, "RepoNotFound"), "Check the name"),
        (("/api/", 404, "RevisionNotFound"), "no such branch, tag or commit"),
        (("/resolve/", 500, ""), "Check the connection"),
        (("/resolve/", None), "Check the connection"),
    ],
)
def test_a_failed_download_is_named_in_two_lines(site, fault, message):
    site.fault = fault
    with pytest.raises(UserError, match=message) as raised:
        hub.download("owner/name", ["config.json"])
    assert str(raised.value).count("\n") == 1


def test_a_refusing_proxy_is_named(site, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", site.url.replace("http", "https"))
    for name, value in (("https_proxy", site.url), ("no_proxy", "")):
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.upper(), value)
    huggingface_hub.close_session()
    with pytest.raises(UserError, match=r"407.*\nThe proxy refused"):
        hub.download("owner/name", ["config.json"])


def test_offline_a_model_that_is_not_cached_is_named(site, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        hub.download("owner/name", ["config.json"])
