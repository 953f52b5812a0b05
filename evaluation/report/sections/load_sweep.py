"""A run's load sweep. Every change from the default variant says whether it may be noise."""

import dataclasses
import functools
from typing import Any

from ....workdir.results import with_ema
from ... import throughput
from ...provenance import Provenance
from ...throughput import SPEED, VARIANTS, Measured
from .. import sets
from ..axes import Axis
from ..charts import NEUTRAL, Chart, Point, Series, chart
from ..runs import Run
from ..tables import Cell, Table, noise_mark, number, percent


class Section:
    """The page lays out its `notes`, `summaries`, `charts` and each variant's `levels`."""

    def __init__(self, run: Run, sweep: dict[str, Any]) -> None:
        self.run, self.sweep, self.settings = run, sweep, sweep["settings"]
        self.variants = list(sweep["summary"])
        self.limit = self.settings["limits"]["ttft_ms"]
        self.at = functools.partial(throughput.points_of, sweep["points"])

    @property
    def subject(self) -> str:
        """What was measured. Flags may have changed an evaluator, so its name does not say."""
        sweep = self.sweep
        settings = ", ".join(f"{name}={x}" for name, x in (sweep["sampling"] or {}).items())
        what = f"{sweep['evaluator']} ({settings or 'its settings were not recorded'})"
        return with_ema(f"{what} at step {sweep['step']:,}", sweep["ema"])

    def landmarks(self, variant: str) -> dict[str, Any]:
        return throughput.capacity(self.at(variant, "concurrency"), self.limit)

    def requests(self, point: Measured) -> int:
        return throughput.requests_at(point.get("concurrency"), self.settings["requests"])

    def name(self, variant: str) -> Cell:
        colours = dict(zip(VARIANTS, (self.run.colour, *NEUTRAL), strict=True))
        return Cell(variant, colour=colours[variant])

    def notes(self) -> list[str]:
        sweep, seeds = self.sweep, len(self.settings["seeds"])
        setup = [f"Measured {'with' if sweep['layout'] else 'without'} a layout"]
        if sweep["answer_tokens_only"]:
            setup.append("with logits for answer tokens only")
        setup.append(f"on {sweep['hardware']}")
        if sweep["data"]:
            setup.append(f"with requests from {sets.label(Provenance(**sweep['data']), {})}")
        fewest, most = (pick(map(self.requests, sweep["points"])) for pick in (min, max))
        requests = f"{fewest:,} to {most:,}" if most > fewest else f"{fewest:,}"
        return [
            ", ".join(setup) + ".",
            f"Each point is the median of {seeds} {'seeds' if seeds > 1 else 'seed'}, with "
            f"{requests} requests for each. "
            f"The latency limits are {self.limit:,g} ms to the first token "
            f"and {self.settings['limits']['time_per_token_ms']:,g} ms for each token. Bars in "
            "charts are ranges over the seeds.",
        ]

    def summaries(self) -> list[Table]:
        return [self.capacity(), self.changes()] if len(self.variants) > 1 else [self.capacity()]

    def capacity(self) -> Table:
        rows = list(map(self.capacity_of, self.variants))
        layout = "layout" if self.sweep["layout"] else ""
        return Table(
            "How much load it takes",
            rows,
            caption="These levels follow from the medians alone, so one noisy point can move them.",
            explained=[*rows[0], "concurrency", layout, *self.variants],
        )

    def capacity_of(self, variant: str) -> dict[str, Cell | str]:
        summary, levels = self.sweep["summary"][variant], self.at(variant, "concurrency")
        found = self.landmarks(variant)

        def level(kind: str, figure: str, words: str) -> Cell:
            if (x := found[f"{kind}_concurrency"]) is None:
                return Cell("none")
            return Cell(f"concurrency {x}", words.format(number(levels[x][figure]["median"])))

        saturation = level("plateau", SPEED, "{} tokens/s")
        if found["plateau_concurrency"] is None:
            gains = throughput.gains(throughput.medians(levels, SPEED))
            note = f"the last step up gained {gains[-1]:.0%}" if gains else "one level was measured"
            saturation = Cell("Not reached", note)
        saved = f"{summary['bytes_saved']:,} saved" if summary["bytes_saved"] else ""
        return {
            "Variant": self.name(variant),
            "Saturation": saturation,
            "Fastest": level("fastest", SPEED, "{} tokens/s"),
            f"Most within the SLO (p99 TTFT ≤ {self.limit:,g} ms)": level(
                "slo", "ttft_p99_ms", "p99 {} ms"
            ),
            "Best goodput": level("best_goodput", "goodput", "{} requests/s"),
            "Weights (bytes)": Cell(number(summary["weights_bytes"]), saved),
        }

    def mark(self, *, is_noise: bool) -> str:
        """Marks a change in a timing. One seed gives no range to judge it by."""
        return noise_mark(is_noise=is_noise) if len(self.settings["seeds"]) > 1 else "untested"

    def changes(self) -> Table:
        default = self.at("default", "concurrency")
        level = 32 if 32 in default else max(default)

        def row(variant: str) -> dict[str, Cell]:
            own = self.at(variant, "concurrency")

            def at_fastest(whose: str) -> Cell:
                x = self.landmarks(whose)["fastest_concurrency"]
                change = self.speed_change(own[x], default[x])
                return dataclasses.replace(change, note=f"{change.note} at concurrency {x}")

            return {
                "Variant": self.name(variant),
                "Tokens/s at the default's fastest level": at_fastest("default"),
                "Tokens/s at its own fastest level": at_fastest(variant),
                f"Tokens/s at concurrency {level}": self.speed_change(own[level], default[level]),
                "Tokens/s at fixed rates": self.over_rates(variant, SPEED, "throughput_change_pct"),
                "TTFT p50 at fixed rates": self.over_rates(
                    variant, "ttft_p50_ms", "ttft_change_pct"
                ),
                "Accuracy": self.accuracy_change(own[min(own)], default[min(own)]),
            }

        return Table(
            "Changes from the default",
            [self.judged(row(variant)) for variant in self.variants[1:]],
            caption="A change in speed is noise if the two ranges over the seeds overlap, and one "
            "in accuracy if the 95% intervals do. With so few seeds, repeat any other before you "
            "rely on it. At a concurrency every slot is busy. At a fixed rate some are idle and "
            "the arrivals cap tokens/s, so a variant can gain in the one and lose in the other.",
        )

    def judged[T](self, row: dict[str, T]) -> dict[str, T]:
        """Drops the columns that need references, if the model only continued raw text."""
        idle = () if self.sweep["has_references"] else ("Accuracy", "Right goodput")
        return {name: cell for name, cell in row.items() if name not in idle}

    def apart(self, ours: Measured, default: Measured, figure: str) -> int:
        """1 or -1 if our seeds all lie above or below the default's, and otherwise 0."""
        a, b = ours[figure], default[figure]
        if len(self.settings["seeds"]) < 2 or throughput.ranges_overlap(a, b):
            return 0
        return 1 if a["median"] > b["median"] else -1

    def speed_change(self, ours: Measured, default: Measured) -> Cell:
        new, old = ours[SPEED]["median"], default[SPEED]["median"]
        return Cell(
            f"{throughput.pct_change(new, old):+.1f}%",
            f"{number(old)} → {number(new)}",
            self.mark(is_noise=not self.apart(ours, default, SPEED)),
        )

    def over_rates(self, variant: str, figure: str, summary_key: str) -> Cell:
        """A mean of changes is beyond noise only if each is, in the same direction."""
        default, change = self.at("default", "rate"), self.sweep["summary"][variant][summary_key]
        sides = [self.apart(p, default[x], figure) for x, p in self.at(variant, "rate").items()]
        clear = sides.count(1 if change > 0 else -1)
        return Cell(
            f"{change:+.1f}%",
            f"apart at {clear} of {len(sides)} rates",
            self.mark(is_noise=clear < len(sides)),
        )

    def accuracy_change(self, ours: Measured, default: Measured) -> Cell:
        new, old = ours["accuracy"]["median"], default["accuracy"]["median"]
        return Cell(
            f"{100 * (new - old):+.1f} points",
            f"{percent(old)} → {percent(new)} of {self.requests(ours):,} requests",
            noise_mark(is_noise=throughput.accuracies_overlap(ours, default)),
        )

    def levels(self, variant: str) -> Table:
        rows = [
            self.judged(self.level(point, self.at("default", kind)[x]))
            for kind in ("concurrency", "rate")
            for x, point in self.at(variant, kind).items()
        ]
        return Table(
            f"Every level: {variant}",
            rows,
            caption="Beneath each median is its range over the seeds, and beneath accuracy its 95% "
            f"interval. Requests at a rate share {self.settings['slots_at_rates']} slots, and "
            "their time in the queue counts.",
            folded=variant != "default",
        )

    def level(self, point: Measured, default: Measured) -> dict[str, Cell | str]:
        def spread(figure: str) -> Cell:
            middle, low, high = (number(point[figure][x]) for x in ("median", "min", "max"))
            return Cell(middle, f"{low} to {high}")

        late = point["ttft_p99_ms"]["median"] > self.limit
        rate, low, high = (point[f"accuracy{end}"]["median"] for end in ("", "_low", "_high"))
        row: dict[str, Cell | str] = {
            "Load": f"{point['rate']:g} a second"
            if "rate" in point
            else f"concurrency {point['concurrency']}",
            "Requests": number(self.requests(point)),
            "Tokens/s": spread(SPEED),
        }
        if point is not default:
            row["Against the default"] = self.speed_change(point, default)
        return row | {
            "TTFT p50 (ms)": spread("ttft_p50_ms"),
            "TTFT p99 (ms)": dataclasses.replace(
                spread("ttft_p99_ms"), mark="over limit" if late else ""
            ),
            "Time a token p99 (ms)": spread("time_per_token_p99_ms"),
            "Goodput": spread("goodput"),
            "Right goodput": spread("correct_goodput"),
            "Accuracy": Cell(percent(rate), f"{percent(low)} to {percent(high)}"),
        }

    def charts(self) -> list[Chart]:
        def line(variant: str, kind: str, figure: str) -> Series:
            spreads = ((x, point[figure]) for x, point in self.at(variant, kind).items())
            points = [Point(x, y["median"], y["min"], y["max"]) for x, y in spreads]
            return Series(variant, self.name(variant).colour, points)

        def draw(title: str, kind: str, figure: str, y: Axis, **options: Any) -> list[Chart]:
            x = Axis("Concurrency", log=True, measured=True)
            x = Axis("Requests arriving a second", measured=True) if kind == "rate" else x
            lines = [line(variant, kind, figure) for variant in self.variants]
            return chart(title, x, y, lines, listed=False, **options)

        limit = (self.limit, f"the limit, {self.limit:,g} ms")
        ms = Axis("Milliseconds", log=True)
        return [
            *draw("Speed", "concurrency", SPEED, Axis("Answer tokens a second")),
            *draw("Time to first token (TTFT), p99", "concurrency", "ttft_p99_ms", ms, limit=limit),
            *draw("Goodput", "concurrency", "goodput", Axis("Requests a second within the limits")),
            *draw("Time to first token at fixed rates, p50", "rate", "ttft_p50_ms", ms),
        ]
