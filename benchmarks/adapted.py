"""An adapted decoder beside `transformers`, one request at a time, in float32.

    python benchmarks/adapted.py FILE --peer_python=PYTHON_WITH_TORCH [--workdir=runs/adapt]

With a workdir, its three evaluators and `generate` on its export take turns at each of a sample
of the file's prompts, prefill included. Without one, the untuned default checkpoint does, and
its logits are compared too.
"""

import argparse
import collections
import pathlib
import sys
import tempfile

import numpy as np
import peer_process

from diffcanvas import cli, model
from diffcanvas.commands.shared import process
from diffcanvas.data.examples import concatenate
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


def compare_answers(parts, weights, names, ask, request):
    drivers = {name: parts.evals[name].driver(weights, request, slots=1) for name in names}
    ds, seconds, texts = parts.eval_ds, collections.Counter(), collections.defaultdict(list)
    ask(["Warm up.", 4])
    for text, prompt in zip(request.examples.inputs, request.prompts, strict=True):
        for name, driver in drivers.items():
            (done,) = driver.generate([parts.evals[name].request(prompt)])
            seconds[name] += done.end
            texts[name].append(ds.loaded_tokenizer.decode(done.tokens))
        theirs = ask([text, ds.admission.answer_limit])
        assert theirs["prompt"] == prompt.tolist(), "transformers has another prompt"
        seconds["transformers"] += theirs["seconds"]
        texts["transformers"].append(theirs["text"])
    for name, taken in seconds.items():
        same = sum(np.equal(texts[name], texts["autoregressive"]))
        print(
            f"{name}: {1000 * taken / len(texts[name]):.0f} ms an answer, "
            f"{seconds['autoregressive'] / taken:.2f}x the speed of autoregressive, "
            f"and its text on {same} of {len(texts[name])}"
        )


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file")
    parser.add_argument("--workdir")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--peer_python", default=sys.executable)
    args = parser.parse_args()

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
    with peer_process.asking(args.peer_python, "decoder_peer.py", source) as ask:
        if not args.workdir:
            compare_logits(source, ask, request, scratch / "logits.npy")
        compare_answers(run.parts, run.weights, names, ask, request)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(pathlib.Path(folder))
