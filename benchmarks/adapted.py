"""An adapted decoder beside `transformers` and llama.cpp.

    python benchmarks/adapted.py FILE --peer_python=PYTHON [--workdir=DIR] [--llama_cpp=BIN]

PYTHON has torch, transformers and gguf, and BIN is the folder of `llama-server`. With a workdir,
its three samplers, in float32 and in int8, and the peers on its export take turns at each of a
sample of the file's prompts, prefill included. The samplers then take turns with 16 slots. Without
a workdir, the untuned default checkpoint answers, and its logits are compared too.
"""

import argparse
import collections
import contextlib
import functools
import pathlib
import statistics
import sys
import tempfile

import joblib
import numpy as np
import peer_process

from diffcanvas import cli, model
from diffcanvas.commands.shared import process
from diffcanvas.data.examples import concatenate
from diffcanvas.evaluation import throughput
from diffcanvas.evaluation.terminal import print_table
from diffcanvas.inference.run import Run
from diffcanvas.inference.source import Source


def compare_logits(source, ask, request, file):
    ours, prompts, theirs = model.from_pretrained(source), request.prompts, []
    for text in request.examples.inputs:
        ask([text, 1, str(file)])
        theirs.append(np.load(file))
    width, pad = max(map(len, prompts)), ours.special_tokens.pad
    padded = [np.pad(prompt, (0, width - len(prompt)), constant_values=pad) for prompt in prompts]
    for name, batch in (("The first prompt alone", prompts[:1]), ("All in a padded batch", padded)):
        pairs = zip(np.asarray(ours.next_token_logits(batch)), theirs, strict=False)
        print(f"{name}: logits differ by {max(abs(a[: len(b)] - b).max() for a, b in pairs):.1e}")


def compare_answers(evaluators, weights, peers, request):
    """`peers` has a function from a text and its tokens to the reply."""
    drivers = {name: x.driver(weights, request, slots=1) for name, x in evaluators.items()}
    decode = evaluators["autoregressive"].ds.loaded_tokenizer.decode
    seconds, texts, passes = (collections.defaultdict(list) for _ in range(3))
    for text, prompt in zip(request.examples.inputs, request.prompts, strict=True):
        for name, driver in drivers.items():
            (done,) = driver.generate([evaluators[name].request(prompt)])
            seconds[name].append(done.end)
            texts[name].append(decode(done.tokens))
            passes[name].append((len(done.tokens), done.passes))
        for name, ask in peers.items():
            theirs = ask(text, prompt.tolist())
            assert theirs.get("prompt", prompt.tolist()) == prompt.tolist(), f"{name}'s prompt"
            seconds[name].append(theirs["seconds"])
            texts[name].append(theirs["text"])
    mean = {name: statistics.fmean(each[1:]) for name, each in seconds.items()}  # One warms up.
    baselines = [name for name in ("autoregressive", "llama.cpp Q8_0") if name in mean]
    rows = [
        [
            name,
            f"{1000 * taken:.0f}",
            *(f"{mean[other] / taken:.2f}x" for other in baselines),
            f"{np.divide(*np.sum(passes[name], 0)):.2f}" if name in passes else "",
            sum(np.equal(texts[name], texts["autoregressive"])),
        ]
        for name, taken in mean.items()
    ]
    columns = ["", "ms an answer", *(f"against {name}" for name in baselines), "tokens/forward"]
    title = f"One request at a time, {len(request.prompts)} in all"
    print_table(title, [*columns, "the same text"], rows)


def compare_under_load(evaluators, weights, request, slots=16, rounds=3):
    drivers = {name: x.driver(weights, request, slots=slots) for name, x in evaluators.items()}
    speeds, texts = collections.defaultdict(list), {}
    for _ in range(rounds):
        for name, driver in drivers.items():
            done = driver.generate(list(map(evaluators[name].request, request.prompts)))
            speeds[name].append(throughput.measure(done)[throughput.SPEED])
            texts[name] = [each.tokens for each in done]
    rows = []
    for name, own in speeds.items():
        low, *_, high = ratios = sorted(np.divide(own, speeds["autoregressive"]))
        ratio = f"{statistics.median(ratios):.2f}x ({low:.2f} to {high:.2f})"
        same = sum(map(list.__eq__, texts[name], texts["autoregressive"]))
        rows.append([name, f"{statistics.median(own):.0f}", ratio, same])
    columns = ["", "tokens/s", "against autoregressive", "the same text"]
    print_table(f"{slots} slots, median of {rounds} rounds", columns, rows)


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file")
    parser.add_argument("--workdir")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--peer_python", default=sys.executable)
    parser.add_argument("--llama_cpp", metavar="BIN", help="needs --workdir")
    args = parser.parse_args()
    if args.llama_cpp and not args.workdir:
        parser.error("--llama_cpp needs --workdir")

    process.keep_freed_memory()
    if args.workdir:
        run = Run(Source(None, {"workdir": args.workdir}))
        source, names = scratch / "export", ["autoregressive", "speculative", "diffusion"]
        cli.run(["export", f"--cfg.workdir={args.workdir}", f"--out={source}", "--dtype=float32"])
    else:
        short = {"workdir": str(scratch), "aux.num_canvases": "6"}
        run = Run(Source("adapt", short), step=0)
        source, names = run.parts.model.pretrained.source, ["autoregressive"]
    examples = concatenate(list(run.parts.eval_ds.task.read(args.file, need_answers=False)))
    rows = np.random.default_rng(0).permutation(len(examples))[: args.count]
    request = run.parts.eval_ds.admission.encode(examples.take(rows))
    evaluators = {name: run.parts.evals[name] for name in names}
    most = evaluators["autoregressive"].answer_limit
    evaluators |= {f"{name} int8": x.replace(quantize="int8") for name, x in evaluators.items()}
    with contextlib.ExitStack() as stack:
        start = functools.partial(peer_process.asking, args.peer_python)
        ask = stack.enter_context(start("decoder_peer.py", source))
        if not args.workdir:
            compare_logits(source, ask, request, scratch / "logits.npy")
        peers = {"transformers": lambda text, _: ask([text, most])}
        for kind in ("F32", "Q8_0") if args.llama_cpp else ():
            given = args.llama_cpp, source, kind, str(joblib.cpu_count())
            own = stack.enter_context(start("llama_cpp_peer.py", *given))
            peers[f"llama.cpp {kind}"] = lambda _, tokens, own=own: own([tokens, most])
        compare_answers(evaluators, run.weights, peers, request)
    if args.workdir:
        compare_under_load({name: evaluators[name] for name in names}, run.weights, request)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(pathlib.Path(folder))
