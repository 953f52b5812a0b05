"""`serve` under `guidellm`, beside `bench` at the same concurrency and on the same prompts.

    python benchmarks/serving.py SOURCE FILE.jsonl --guidellm=PATH [--eval_name=NAME]

The file has a `prompt` and a `response` on each line. `guidellm` needs PyTorch, so install it in an
environment of its own. It shares the machine with the server, and `bench` has the machine to itself.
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

COMMAND = [sys.executable, "-m", "diffcanvas.cli"]


def by_bench(args, prompts, folder):
    flags = [f"--examples={prompts}", f"--concurrency={args.concurrency}", "--variants=default"]
    flags += [f"--requests={args.requests}", "--rates=1000", f"--eval_name={args.eval_name}"]
    command = [*COMMAND, "bench", args.source, *flags, f"--out={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    point = json.loads((folder / "sweep.json").read_text())["points"][0]
    return point["output_tokens_per_second"]["median"]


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
    subprocess.run(command, check=True, cwd=folder, env=environment)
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
    direct = by_bench(args, prompts, folder)
    command = [*COMMAND, "serve", args.source, "--port=0", f"--eval_names={args.eval_name}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            url = re.search(r"(http://\S+)/v1", line)[1]
            rates = [by_guidellm(args, prompts, folder, url) for _ in range(args.repeats)]
        finally:
            server.terminate()
    served = statistics.median(rates)
    print(f"bench: {direct:.1f} tokens/s")
    print(f"guidellm: {served:.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f})")
    print(f"The server gives {served / direct:.0%} of bench's.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(pathlib.Path(scratch))
