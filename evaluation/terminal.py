"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

import rich.box
import rich.console
import rich.table

from ..workdir.results import Result
from .provenance import Provenance
from .scorers.scores import ends_of, figure, is_rate

_ALSO_SHOWN = {"exact_match": ".1%", "final_number_match": ".1%", "rouge_l": ".1f", "chrf": ".1f"}
_HEADINGS = {"final_number_match": "final-answer accuracy"}
_OVER_SAMPLES = ("pass_at_1", "pass_at_k", "majority_accuracy")


def print_table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1
) -> None:
    """The first `labels` columns hold words, and the others figures."""
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="left" if index < labels else "right", no_wrap=True)
    for row in rows:
        table.add_row(*map(str, row))
    # So wide that no figure is ever cut. A table takes only what it needs.
    console = rich.console.Console(markup=False, highlight=False, emoji=False, width=10_000)
    console.print(f"\n{title}", table, "", sep="\n")


def shown(metrics: dict[str, float], name: str) -> tuple[str, str]:
    """Formats a metric and, if it has one, its interval."""
    write = ("{:.1%}" if is_rate(metrics, name) else "{:.4g}").format
    return write(metrics[name]), " to ".join(map(write, ends_of(metrics, name) or ()))


def print_result(result: Result) -> None:
    for name, metrics in result.metrics.items():
        if metrics and name not in result.sampled:
            settings = (f"{key}={value}" for key, value in result.settings(name).items())
            title = ", ".join([f"Step {result.step}", *settings])
            print_table(title, ["evaluator", *metrics], [[name, *map(figure, metrics.values())]])
    if result.sampled:
        _print_sampled(result)
    if several := {name: m for name, m in result.sampled.items() if "pass_at_k" in m}:
        print_table(
            "Over several samples, with 95% intervals",
            ["evaluator", "k", *_OVER_SAMPLES],
            [
                [name, m["samples"], *("{} ({})".format(*shown(m, x)) for x in _OVER_SAMPLES)]
                for name, m in several.items()
            ],
        )


def _print_sampled(result: Result) -> None:
    leading, first = next(iter(result.sampled.items()))
    data = Provenance(**result.details["setups"][leading]["data"])
    layout = "with" if first["layout"] else "without"
    also = [name for name in list(first)[1:] if name in _ALSO_SHOWN]
    left_out = f" ({first['too_long']:,} more were too long)" if first.get("too_long") else ""
    seen = f", {first['trained_on'] or 'none'} of them trained on" if "trained_on" in first else ""
    print_table(
        f"Step {result.step}, {data.size} of {result.label}{left_out}{seen}, {layout} a layout, "
        f"on {result.details['hardware']}",
        [
            "evaluator",
            _HEADINGS.get(headline := next(iter(first)), headline),
            "95% interval",
            *(_HEADINGS.get(name, name) for name in also),
            "unfinished",
            "steps",
            "tokens/forward",
            "examples/s",
            "tokens/s",
            "sampler",
        ],
        [
            [
                f"{name} (answer tokens)" if m["answer_tokens_only"] > m["layout"] else name,
                *shown(m, next(iter(m))),
                *(format(m[other], _ALSO_SHOWN[other]) if other in m else "" for other in also),
                f"{m['unfinished']:,}",
                f"{m['denoising_steps']:.1f}",
                f"{m['tokens_per_forward']:.2f}",
                f"{m['examples_per_second']:,.1f}",
                f"{m['output_tokens_per_second']:,.0f}",
                result.details["samplers"][name].partition("(")[0][:30],
            ]
            for name, m in result.sampled.items()
        ],
    )
    for name, m in result.sampled.items():
        if "aup" in m:
            best = f"{m['aup_best_accuracy']:.1%}"
            print(f"The thresholds of {name} give an AUP of {m['aup']:.0f}. The best has {best}.")
    if any(m["unfinished"] for m in result.sampled.values()):
        print("An unfinished answer hit the length limit, which `eval --max_tokens=N` sets.")


def _marked(change: str, may_be_noise: bool) -> str:
    return f"~{change}" if may_be_noise else change


def _accuracy(point: dict[str, Any]) -> str:
    rate, low, high = (point[f"accuracy{end}"]["median"] for end in ("", "_low", "_high"))
    return f"{rate:.1%} ({low:.0%} to {high:.0%})"


def _speedup(summary: dict[str, Any], level: str) -> str:
    ratio = summary[f"speedup_at_{level}"]
    return _marked(f"{ratio:.2f}x", summary[f"speed_overlaps_at_{level}"]) if ratio else ""


def print_sweep(sweep: dict[str, Any]) -> None:
    medians = ("output_tokens_per_second", "ttft_p50_ms", "ttft_p99_ms", "goodput")
    sampling = ", ".join(f"{name}={value}" for name, value in sweep["sampling"].items())
    print_table(
        f"{sweep['evaluator']} ({sampling}) at step {sweep['step']:,}, on {sweep['hardware']}: "
        "medians of the default variant",
        ["load", "tokens/s", "TTFT p50 ms", "TTFT p99 ms", "goodput/s", "accuracy (95% interval)"],
        [
            [
                f"{p['rate']:g} a second" if "rate" in p else f"concurrency {p['concurrency']}",
                *(f"{p[name]['median']:,.1f}" for name in medians),
                _accuracy(p) if sweep["has_references"] else "no references",
            ]
            for p in sweep["points"]
            if p["variant"] == "default"
        ],
    )
    print_table(
        "Concurrencies, and changes from the default (~ where it may be noise)",
        [
            "variant",
            "saturation",
            "SLO",
            "best goodput",
            "speed at 32",
            f"speed at {sweep['summary']['default']['fastest_concurrency']} (default's fastest)",
            "accuracy",
            "TTFT",
            "bytes saved",
        ],
        [
            [
                variant,
                s["plateau_concurrency"] or "not reached",
                *(s[f"{name}_concurrency"] or "none" for name in ("slo", "best_goodput")),
                *(_speedup(s, level) for level in ("32", "fastest")),
                _marked(f"{s['accuracy_change']:+.1%}", s["accuracy_overlaps"])
                if sweep["has_references"]
                else "",
                _marked(f"{s['ttft_change_pct']:+.0f}%", s["overlapping_rates"] > 0),
                f"{s['bytes_saved']:,}",
            ]
            for variant, s in sweep["summary"].items()
        ],
    )
