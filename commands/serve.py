"""`diffcanvas serve`."""

import argparse
import os

from .shared import arguments, process

_KEY = "DIFFCANVAS_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    arguments.add_evaluators(parser)
    arguments.add_sampler(parser)
    arguments.add_answers(parser)
    arguments.add_quantize(parser)
    parser.add_argument("--host", default="127.0.0.1", help="one that others can reach needs a key")
    parser.add_argument(
        "--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one"
    )
    parser.add_argument("--api_key", help=f"default: ${_KEY}, which other users cannot see")
    parser.add_argument(
        "--max_queue",
        type=arguments.positive,
        default=256,
        help="answers that may be running or waiting; default: %(default)s",
    )


def run(args: argparse.Namespace) -> None:
    from ..inference.server import listening

    key = args.api_key or os.environ.get(_KEY)
    with listening.bind(args.host, args.port, key) as bound:
        process.start(args)
        from ..inference.server.app import make_app
        from .shared import runs

        trained = runs.open_run(args)
        names = args.eval_names or list(trained.parts.evals) or [None]
        evaluators = runs.with_flags(args, trained, list(map(trained.sampling, names)), None)
        answerers = {
            x.name: trained.answerer(x.name, **arguments.answers(args)) for x in evaluators
        }
        # Only the first is compiled before the start, unless the user has chosen them.
        for answerer in list(answerers.values())[: None if args.eval_names else 1]:
            driver = answerer.driver()
            driver.engine.warm_up(driver.params)
        app = make_app(answerers, api_key=key, max_queue=args.max_queue)
        listening.serve(app, bound, f"Serving {', '.join(answerers)}")
