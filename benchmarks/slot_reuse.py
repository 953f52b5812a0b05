"""Slot reuse beside fixed batches, on a shuffled mix of easy and hard generated puzzles.

python benchmarks/slot_reuse.py WORKDIR
"""

import itertools
import statistics
import sys
import time

import numpy as np

import diffcanvas
from diffcanvas.commands.shared import process

process.quieten()
process.keep_freed_memory()

from diffcanvas.data.examples import concatenate  # noqa: E402
from diffcanvas.data.sudoku import Generated  # noqa: E402

run = diffcanvas.load(sys.argv[1])
evaluator = run.sampling()
mix = Generated(count=512, seed=1, easy_share=0.75, climb=20)
request = evaluator.ds.request(concatenate(list(mix.chunks())))
driver = evaluator.driver(run.weights, request, widths=[])
requests, slots = list(map(evaluator.request, request.prompts)), driver.engine.slots
rates, answers = {True: [], False: []}, {}
for reuse in (True, False) * 3:
    batches = [requests] if reuse else itertools.batched(requests, slots)
    began = time.perf_counter()
    answers[reuse] = [done.tokens for batch in batches for done in driver.generate(batch)]
    rates[reuse].append(len(requests) / (time.perf_counter() - began))
np.testing.assert_equal(answers[True], answers[False])
reused, fixed = (statistics.median(rates[reuse]) for reuse in (True, False))
print(f"{slots} slots: {reused:.0f} puzzles/s with reuse, {fixed:.0f} in fixed batches")
print(f"{reused / fixed:.2f}x, with identical predictions")
