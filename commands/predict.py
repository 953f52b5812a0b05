"""`diffcanvas predict`."""

import argparse
import json
import sys

from .shared import arguments, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("file", metavar="FILE", help="- is standard input")
    arguments.add_columns(parser)
    parser.add_argument("--eval_name", help="whose sampler to use; default: the first evaluator")
    arguments.add_sampler(parser)
    arguments.add_answers(parser)
    arguments.add_quantize(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    parser.add_argument("--trace", action="store_true", help="show every pass before each answer")


def run(args: argparse.Namespace) -> None:
    process.start(args)
    from ..evaluation import RewardScorer, TextScorer, tracing
    from .shared import runs

    trained = runs.open_run(args)
    evaluator, admitted = runs.one_request(args, trained, args.file, need_answers=False)
    if isinstance(evaluator.scorer, RewardScorer):  # New prompts may lack the columns it reads.
        evaluator = evaluator.replace(scorer=TextScorer())
    driver = evaluator.driver(trained.weights, admitted)
    scores = evaluator.score(driver, admitted)
    answered = zip(admitted.prompts, admitted.examples.answers, scores.rows, strict=True)
    if args.trace and not args.json:
        print(tracing.LEGEND)
    gaps = set(admitted.left_out)
    for place in range(len(scores.rows) + len(gaps)):
        if place in gaps:  # So that the lines still match the inputs.
            print(json.dumps({"too_long": True}) if args.json else "")
            continue
        prompt, answer, row = next(answered)
        if not answer:  # There was nothing to compare with.
            unknown = ("correct", "correct_samples", "response", evaluator.ds.task.features[1])
            row = {key: value for key, value in row.items() if key not in unknown}
        passes = evaluator.passes(driver, prompt) if args.trace else []
        if args.json:
            print(json.dumps(row | {"trace": passes} if args.trace else row))
        else:
            print(*tracing.lines(passes), evaluator.scorer.show(row), sep="\n")
    if (cut := scores.metrics["unfinished"]) and not evaluator.ds.task.is_raw_text:
        print(
            f"{cut:,} of {len(scores.rows):,} answers were cut at {evaluator.answer_limit:,} "
            "tokens. --max_tokens sets that limit.",
            file=sys.stderr,
        )
