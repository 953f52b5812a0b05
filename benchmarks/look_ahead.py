"""Whether a model uses the fixed text after a skeleton's gap.

    python benchmarks/look_ahead.py SOURCE FILE.jsonl

Each skeleton is the first canvas of a `response` in the file, with a gap for its first token. The
prompt is always "please", so only the fixed text can tell the model what the gap holds.
"""

import json
import pathlib
import sys

import diffcanvas

run, lines = diffcanvas.load(sys.argv[1]), pathlib.Path(sys.argv[2]).read_text().splitlines()
ds = run.sampling().ds
replies, rows = ds.admission.replies, list(map(json.loads, lines[:: max(1, len(lines) // 50)]))
canvases = [replies.encode_opening(row["response"])[: ds.canvas_size] for row in rows]
for name in ("diffusion", "autoregressive"):
    right = sum(
        run.generate(["please"], evaluator=name, skeleton=[1, replies.spell(tokens[1:])])
        == [replies.spell(tokens)]
        for tokens in canvases
    )
    print(f"{name}: {right} of {len(rows)} gaps are right")
