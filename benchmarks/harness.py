"""`lm-eval`'s back end against the harness's own `hf`, on ARC-Easy and LAMBADA.

    python benchmarks/harness.py ARC.jsonl LAMBADA.jsonl --peer_python=PYTHON

ARC's rows have `query`, `choices` and `gold`, and LAMBADA's have `text`. The peer's Python needs
`torch`, `transformers`, `accelerate` and `lm-eval`. Both sides compute in float32, and take turns
on the same requests. Each has answered a few before the clock starts.
"""

import argparse
import itertools
import json
import pathlib
import time

import numpy as np
from lm_eval.api.instance import Instance
from peer_process import asking

import diffcanvas
from diffcanvas.inference.harness.backend import Backend

ROUNDS = 4

parser = argparse.ArgumentParser()
parser.add_argument("files", nargs=2, type=pathlib.Path)
parser.add_argument("--peer_python", required=True)
parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--peer_batch", default="16")
args = parser.parse_args()

arc, lambada = (list(map(json.loads, file.read_text().splitlines())) for file in args.files)
# Each row's requests, as the harness's `arc_easy` and `lambada_openai` make them.
tasks = {
    "ARC-Easy": [[(f"{x['query']}\nAnswer:", f" {y}") for y in x["choices"]] for x in arc],
    "LAMBADA": [[(a, f" {b}")] for a, _, b in (x["text"].rpartition(" ") for x in lambada)],
}
backend = Backend(diffcanvas.load(args.checkpoint).answerer())


def ours(pairs):
    requests, began = (
        [Instance("loglikelihood", {}, pair, 0) for pair in pairs],
        time.perf_counter(),
    )
    return {"results": backend.loglikelihood(requests), "seconds": time.perf_counter() - began}


def verdict(pairs, results):
    """The choices by `acc` and by `acc_norm`, and whether greedy decoding would give each."""
    nats = np.array([each for each, _ in results])
    lengths = [len(continuation) - 1 for _, continuation in pairs]
    return nats.argmax(), (nats / lengths).argmax(), [is_greedy for _, is_greedy in results]


with asking(args.peer_python, "harness_peer.py", args.checkpoint, args.peer_batch) as theirs:
    for name, rows in tasks.items():
        for side in (ours, theirs):
            side([pair for row in rows[:8] for pair in row])
        replies = [], []
        for some in itertools.batched(rows, -(-len(rows) // ROUNDS)):
            for side, own in zip((ours, theirs), replies, strict=True):
                own.append(side([pair for row in some for pair in row]))
        seconds = np.array([[x["seconds"] for x in own] for own in replies])
        results = [[each for x in own for each in x["results"]] for own in replies]
        gap = max(abs(a - b) for (a, _), (b, _) in zip(*results, strict=True))
        verdicts = [
            [verdict(row, list(itertools.islice(found, len(row)))) for row in rows]
            for found in map(iter, results)
        ]
        same, ratios = sum(map(tuple.__eq__, *verdicts)), seconds[1] / seconds[0]
        print(
            f"{name}: ours {seconds[0].sum():.1f} s, hf {seconds[1].sum():.1f} s, "
            f"{seconds[1].sum() / seconds[0].sum():.2f}x ({ratios.min():.2f} to "
            f"{ratios.max():.2f}); the same verdict on {same} of {len(rows)} rows; "
            f"log-likelihoods within {gap:.1g} nats"
        )
