"""The `hf` side of `harness.py`. It answers a JSON list of pairs on each line of its input."""

import json
import sys
import time

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

model = HFLM(sys.argv[1], device="cpu", dtype="float32", batch_size=int(sys.argv[2]))
for line in sys.stdin:
    requests = [Instance("loglikelihood", {}, tuple(pair), 0) for pair in json.loads(line)]
    began = time.perf_counter()
    results = model.loglikelihood(requests, disable_tqdm=True)
    print(json.dumps({"results": results, "seconds": time.perf_counter() - began}), flush=True)
