"""`serve` under `guidellm`, beside `bench` at the same concurrency and on the same prompts.

    python benchmarks/serving.py SOURCE FILE.jsonl --guidellm=PATH [--eval_name=NAME]

The file has a `prompt` and a `response` on each line. `guidellm` needs PyTorch, so install it in an
environment of its own. The two sides take turns. `guidellm` shares the machine with the server.
"""

import argparse
import json
import os
import pathlib
import random
import re
import statistics
import subprocess
import sys
import tempfile

import diffcanvas
from diffcanvas.commands.shared import process

process.quieten()
process.keep_freed_memory()

from diffcanvas.evaluation.sweep import Sweep  # noqa: E402
from diffcanvas.inference.run import read  # noqa: E402


def bench(args, prompts):
    """Returns a function that measures the point of `bench` at this concurrency, with one seed."""
    run = diffcanvas.load(args.source)
    evaluator = run.sampling(args.eval_name)
    pool = evaluator.ds.request(read(str(prompts), evaluator.ds.task))
    driver = evaluator.driver(run.weights, pool, slots=args.concurrency)
    driver.engine.prepare()
    driver.engine.warm_up(driver.params)
    sweep, requests = (
        Sweep(seeds=[0], requests=args.requests),
        list(map(evaluator.request, pool.prompts)),
    )

    def measure():
        point = sweep.measure(
            driver, requests, lambda picks, _: [True] * len(picks), args.concurrency
        )
        return point["output_tokens_per_second"]["median"]

    return measure


def by_guidellm(args, prompts, folder, url):
    command = [args.guidellm, "run", "--disable-console"]
    command += ["--backend", f"kind=openai_http,target={url},model={args.eval_name}"]
    command += ["--profile", f"kind=concurrent,streams={args.concurrency}"]
    command += ["--tokenizer", f"kind=huggingface_auto,model={args.tokenizer}"]
    command += ["--data", f"kind=json_file,path={prompts}"]
    command += ["--constraint", f"kind=max_requests,count={args.requests}"]
    command += ["--output", f"kind=json,path={folder}/guidellm.json"]
    # Its ten processes would take the server's cores.
    environment = os.environ | {"GUIDELLM__MAX_WORKER_PROCESSES": "1"}
    subprocess.run(command, check=True, cwd=folder, env=environment, stderr=subprocess.DEVNULL)
    metrics = json.loads((folder / "guidellm.json").read_text())["benchmarks"][0]["metrics"]
    if (answered := metrics["request_totals"]["successful"]) != args.requests:
        sys.exit(f"Only {answered} of {args.requests} requests were answered.")
    return metrics["output_tokens_per_second"]["successful"]["mean"]


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source")
    parser.add_argument("file", type=pathlib.Path)
    parser.add_argument("--guidellm", default="guidellm")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--eval_name", default="diffusion")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--requests", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    prompts, lines = folder / "prompts.jsonl", args.file.read_text().splitlines()
    prompts.write_text("\n".join(random.Random(0).sample(lines, args.requests)))
    by_bench, ratios = bench(args, prompts), []
    command = [sys.executable, "-m", "diffcanvas.cli", "serve", args.source, "--port=0"]
    command += [f"--eval_names={args.eval_name}", f"--cfg.eval_ds.batch_size={args.concurrency}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            url = re.search(r"(http://\S+)/v1", line)[1]
            for _ in range(args.repeats):
                direct, served = by_bench(), by_guidellm(args, prompts, folder, url)
                print(f"bench {direct:.1f} tokens/s, guidellm {served:.1f}", flush=True)
                ratios.append(served / direct)
        finally:
            server.terminate()
    spread = f"{min(ratios):.0%} to {max(ratios):.0%}"
    print(f"The server gives {statistics.median(ratios):.0%} of bench's ({spread}).")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(pathlib.Path(scratch))
