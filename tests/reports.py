"""Folders to report on, made with the real scorers and no model, and a reader of the page."""

import dataclasses
import json
import pathlib
import re
import uuid

import lxml.html
import pytest
from etils import epath
from helpers import examples, puzzles

from diffcanvas.common.intervals import wilson
from diffcanvas.common.storage.files import write_lines
from diffcanvas.common.trees import short_hash
from diffcanvas.evaluation import SudokuScorer, TextScorer, report, throughput, tracing
from diffcanvas.evaluation.provenance import Provenance
from diffcanvas.evaluation.sweep import Sweep, summarise
from diffcanvas.model.engine.requests import Completion
from diffcanvas.workdir.folder import Workdir
from diffcanvas.workdir.record import Record
from diffcanvas.workdir.results import Result

GPU = "8 × NVIDIA H100 80GB HBM3"
SOLVED = puzzles(1)[0][1]
SPEED = "output_tokens_per_second"


def sudokus(clue_counts):
    """Different puzzles of one solution."""
    kept = [{(i + 7 * n) % 81 for n in range(clues)} for i, clues in enumerate(clue_counts)]
    grids = [[digit if n in own else "0" for n, digit in enumerate(SOLVED)] for own in kept]
    return [(" ".join(grid), " ".join(SOLVED)) for grid in grids]


def revealing(tokens):
    """A trace that reveals one token in each pass."""
    return [
        {"step": n + 1, "canvas": 0, "tokens": tokens, "doubt": None}
        | {"states": ["kept"] * n + ["revealed"] + ["masked"] * (len(tokens) - n - 1)}
        | {"confidence": [0.5] * len(tokens)}
        for n in range(len(tokens))
    ]


def save(
    folder,
    pairs,
    answers,
    *,
    scorer=None,
    step=100,
    source="/data/k.csv",
    first_release=False,
    seconds=1.0,
    settings=(),
    **details,
):
    """`answers` has each evaluator's texts, or which rows it gets right. `NAME8` has 8 passes."""
    sudoku = bool(re.fullmatch(r"(\d ){15,}\d", pairs[0][1]))
    scorer = scorer or (SudokuScorer() if sudoku else TextScorer())
    data = Provenance(source=source, count=len(pairs), fingerprint=short_hash(pairs))
    metrics, rows, samplers, setups = {}, {}, {}, {}
    for name, texts in answers.items():
        wrong = pairs[0][1].replace(" ", "")[::-1] if sudoku else "something else"
        if not isinstance(texts, list):
            texts = [answer if i in texts else wrong for i, (_, answer, *_) in enumerate(pairs)]
        budget = int(re.sub(r"\D", "", name) or 64)
        scores = scorer.score(examples(*list(zip(*pairs, strict=False))[:2]), texts)
        done = [
            Completion(
                i, 0, [0] * 7, 1, 1 + i % budget, 0.001 * budget, 0.003 * budget * (i + 1) * seconds
            )
            for i in range(len(pairs))
        ]
        flags = {"compile_seconds": 1.5, "layout": int(sudoku), "answer_tokens_only": int(sudoku)}
        metrics[name] = scores.metrics | throughput.measure(done) | flags
        rows[name] = [row | {"steps": x.steps} for row, x in zip(scores.rows, done, strict=True)]
        kind = name.rstrip("0123456789").title()
        samplers[name] = f"{kind}(steps={budget}, sure=0.9)"
        setups[name] = {
            "data": dataclasses.asdict(data),
            "budget": budget,
            "settings": {"sampler": kind, "steps": str(budget)} | dict(settings),
        }
    tokens = pairs[0][1].split() if sudoku else ["<b>", " a", "\n"]
    traced = tracing.instructive(next(iter(rows.values()), []))
    traces = [{"row": row} | tracing.stored(revealing(tokens)) for row in traced]
    place = epath.Path(folder) / f"eval/step_{step}/{uuid.uuid4().hex[:8]}"
    details = {
        "step": step,
        "dataset": "eval",
        "time": (age := len(list(pathlib.Path(folder).rglob("metrics.json")))),
        "first_time": age,
        "ema": False,
        "run": None,
        "hardware": "CPU (x86_64, 2 cores)",
        "parameters": 82_052,
        "samplers": samplers,
        "setups": setups,
    } | details
    Result(place, metrics, details).write(rows, dict.fromkeys(rows, pairs), traces)
    if first_release:
        newer = ("setups", "ema", "first_time", "run")
        old = {name: x for name, x in details.items() if name not in newer} | {"format_version": 1}
        old["trace"] = {"row": 0, "steps": [{"step": 3, "text": "a guess"}]}
        (place / "details.json").write_text(json.dumps(old))
        for path in (*place.glob("examples.*"), *place.glob("predictions.*.jsonl")):
            path.unlink()
    return pathlib.Path(place)


def save_training(folder, rate=0.01, steps=5, **config):
    folder.mkdir(parents=True, exist_ok=True)
    schedule = {"__qualname__": "a:trapezoid", "0": rate, "__id__": 1}
    config = {
        "workdir": str(folder),
        "aux": {"learning_rate": rate},
        "schedules": {"rate": schedule},
        "optimizer": {"0": schedule},
    } | config
    links = {"aux.learning_rate": ["schedules.rate.0", "optimizer.0.0"]}
    empty = {field.name: {} for field in dataclasses.fields(Record)}
    Workdir(folder).write_record(Record(**empty | {"config": config, "links": links}))
    speed = {"tokens_per_step": 10, "tokens_per_second": 1e6, "input_wait_share": 0.1}
    speed = {f"perf_stats/{name}": value for name, value in speed.items()}
    losses = [{"step": n, "losses/total": rate + 1 / (n + 1)} for n in range(steps)]
    write_lines(folder / "training.jsonl", [x | speed | {"metrics/own": 2} for x in losses])
    write_lines(folder / "validation.jsonl", [{"step": 4, "validation.losses/total": 0.7}])


def save_sweep(folder):
    """fp8 is half as fast again at 32 slots. All else is within noise, as its 4 right of 8 are."""

    def point(variant, speed, ttft, **level):
        def spread(x, by=0.1):
            return {"median": x, "min": (1 - by) * x, "max": (1 + by) * x}

        right = 4 if variant == "fp8" else 6
        rates = dict(zip(("_low", "_high"), wilson(right, 8), strict=True)) | {"": right / 8}
        figures = {
            SPEED: speed,
            "ttft_p50_ms": ttft,
            "ttft_p99_ms": 2 * ttft,
            "goodput": speed / ttft,
            "correct_goodput": speed / ttft * right / 8,
            "time_per_token_p99_ms": ttft / 40,
        }
        return (
            {"variant": variant, **level}
            | {name: spread(x) for name, x in figures.items()}
            | {f"accuracy{end}": spread(x, 0) for end, x in rates.items()}
        )

    levels = [{"concurrency": n} for n in (1, 4, 32)] + [{"rate": 58.2}, {"rate": 102.0}]
    figures = {
        "default": [(100, 20), (300, 90), (400, 700), (200, 30), (560, 100)],
        "fp8": [(105, 19), (310, 85), (596, 480), (183, 29), (512.4, 50)],
    }
    points = [
        point(variant, *pair, **level)
        for variant, pairs in figures.items()
        for pair, level in zip(pairs, levels, strict=True)
    ]
    limits = throughput.Limits(ttft_ms=250)
    sweep = {
        "layout": False,
        "answer_tokens_only": False,
        "ema": False,
        "data": None,
        "evaluator": "margin",
        "has_references": True,
        "sampling": {"sampler": "Margin", "steps": "2"},
        "hardware": GPU,
        "step": 100,
        "settings": dataclasses.asdict(Sweep(requests=8, limits=limits)) | {"slots_at_rates": 32},
        "points": points,
        "summary": summarise(points, {"default": 4000, "fp8": 1100}, limits),
    }
    folder.mkdir(parents=True, exist_ok=True)
    Workdir(folder).write_sweep(sweep)
    return sweep


def page_of(*folders):
    report.write(folders, path := pathlib.Path(str(folders[0]).partition("@")[0], "report.html"))
    return Page(path)


def words(element):
    return " ".join(element.text_content().split())


class Page:
    """The whole of one, or a section."""

    def __init__(self, source):
        if isinstance(source, pathlib.Path):
            source = lxml.html.fromstring(source.read_text())
            for library in source.xpath("//script[@type='module'] | //style"):
                library.drop_tree()
        self.root, self.text = source, words(source)

    def section(self, heading):
        (found,) = self.root.xpath("//section[contains(h2, $heading)]", heading=heading)
        return Page(found)

    def table(self, title):
        (panel,) = [x for x in self.root.find_class("table") if words(x[0]) == title]
        return self._rows(panel)

    def _rows(self, panel):
        columns = [words(each) for each in panel.iter("th")]
        rows = panel.xpath(".//tbody/tr")
        return [dict(zip(columns, map(words, row), strict=True)) for row in rows]

    @property
    def charts(self):
        return [Chart(self, figure) for figure in self.root.find_class("chart")]

    def chart(self, title):
        (found,) = [each for each in self.charts if each.title == title]
        return found

    @property
    def cards(self):
        return [
            {"name": words(card.find(".//h3")), "data": words(card.find(".//p"))}
            | {name: words(card.find_class(name)[0]) for name in ("headline", "hardware")}
            | {words(x[0]): words(x[1]) for x in card.xpath(".//dl[@class='facts']/div")}
            for card in self.root.find_class("card")
        ]

    @property
    def wrong(self):
        return {name: own for name, own in self.answers.items() if " wrong of " in name}

    @property
    def answers(self):
        """By each listing's heading, its answers' fields by their row."""
        return {
            words(listing[0]): {
                int(item.findtext(".//b").split()[1]): {
                    field[0].text: field[1].text_content() for field in item[1]
                }
                for item in listing.iter("li")
            }
            for listing in self.root.find_class("listing")
        }

    @property
    def terms(self):
        return {words(term) for term in self.root.xpath(".//dl[@class='terms']//dt")}


class Chart:
    def __init__(self, page, figure):
        self.title, self.text = words(figure[0]), words(figure)
        self.spec, self.figures = json.loads(figure.findtext("script")), page._rows(figure)
        self.lines = {line["label"]: line for line in self.spec["data"]["values"]}
        self.encoding = self.spec["layer"][-1]["layer"][-1]["encoding"]
        self.colours = dict(zip(self.lines, self.encoding["color"]["scale"]["range"], strict=True))
        self.legend = [words(each) for each in figure.iter("label")]


def assert_shows(text, *values):
    """Its numbers are these, to their last digit and to at least two."""
    found = re.findall(r"(?<![\w.])([-+]?\d[\d,]*(?:\.(\d+))?(?:e[-+]\d+)?)(%?)", text)
    assert len(found) == len(values), (text, values)
    for (digits, decimals, percent), value in zip(found, values, strict=True):
        shown, value = float(digits.replace(",", "")), value * (100 if percent else 1)
        assert abs(shown - value) <= 0.5001 * 10 ** -len(decimals), (text, values)
        assert decimals or shown == pytest.approx(value, rel=0.01), (text, values)


def with_interval(metrics, name):
    return [metrics[name + end] for end in ("", "_low", "_high") if name + end in metrics]


def check_result(page, folder, run):
    """Every figure that the page has of a result, which must be the run's latest on its set."""
    metrics, details = (
        json.loads((folder / f"{x}.json").read_text()) for x in ("metrics", "details")
    )
    sampled = {name: metrics[name] for name in details["samplers"]}
    leading, first = next(iter(sampled.items()))
    mark = details["setups"][leading]["data"]["fingerprint"]
    section = page.section(mark)

    (card,) = [x for x in page.cards if x["name"] == f"{run}: {leading}" and mark in x["data"]]
    name, _, headline, hardware, *cells = card.values()
    assert_shows(headline.replace("95% interval", ""), *with_interval(first, next(iter(first))))
    assert hardware == f"Timed on {details['hardware']}"
    facts = [first[SPEED], first["examples_per_second"], first["tokens_per_forward"]]
    expected = [[x] for x in (*facts, details["parameters"], details["step"])] + [[]]
    expected += [[first[name]] for name in ("unfinished", "trained_on") if name in first]
    scored = list(first)[: list(first).index("examples_per_second")]
    scored = [name for name in scored if not name.endswith(("_low", "_high"))][1:]
    scored.sort(key=lambda name: name.endswith(("_easy", "_medium", "_hard")))
    for cell, values in zip(
        cells, expected + [with_interval(first, x) for x in scored], strict=True
    ):
        assert_shows(cell, *values)
    assert card["Layout"] == ("with" if first["layout"] else "without")

    every = {row.pop("Name"): row for row in section.table(f"Every figure and setting: {run}")}
    own = [row for row in section.table("Evaluators") if row["Run"].startswith(f"{run} step")]
    for index, ((name, m), row) in enumerate(zip(sampled.items(), own, strict=True), 1):
        for figure in (x for x in m if not x.endswith(("_low", "_high"))):
            assert_shows(every[figure][f"{index}. {name}"], *with_interval(m, figure))
        assert (
            row["Run"].removesuffix(f", {details['hardware']}") == f"{run} step {details['step']:,}"
        )
        cut = m.get("unfinished")
        assert row["Evaluator"] == (f"{name} {cut:,} unfinished" if cut else name)
        rate = with_interval(m, next(iter(m)))
        assert_shows(next(filter(None, list(row.values())[2:])), *rate)
        columns = {
            "Passes": "denoising_steps",
            "Tokens/pass": "tokens_per_forward",
            "Examples/s": "examples_per_second",
            "Tokens/s": SPEED,
            "Latency p50 (ms)": "latency_p50_ms",
            "Latency p99 (ms)": "latency_p99_ms",
        }
        for column, figure in columns.items():
            assert_shows(row[column], m[figure])
        xs = {
            "Accuracy against the budget": details["setups"][name]["budget"],
            "Accuracy against the passes used": m["denoising_steps"],
            "Accuracy against tokens per pass": m["tokens_per_forward"],
            "Accuracy against speed": m[SPEED],
        }
        for chart in (each for each in section.charts if xs.get(each.title)):
            (drawn,) = [
                point[1:]
                for line in chart.lines.values()
                for point in zip(*(line[k] for k in ("note", "x", "y", "low", "high")), strict=True)
                if line["label"].startswith(f"{run}:") and point[0].split(",")[0] == name
            ]
            assert drawn == pytest.approx((xs[chart.title], *rate), rel=1e-6)
            (listed,) = [
                list(row.values())
                for row in chart.figures
                if re.fullmatch(rf"{re.escape(run)}:.* {name}(, threshold .*)?", row["Line"])
            ]
            assert_shows(" ".join(listed[1:]), xs[chart.title], *rate)


def check_sweep(page, folder):
    """Every figure that the page has of `sweep.json`."""
    sweep, section = json.loads((folder / "sweep.json").read_text()), page.section("Load sweep")
    settings, summaries = sweep["settings"], sweep["summary"]
    for variant, summary in summaries.items():  # An earlier release's summary lacks some levels.
        own = throughput.points_of(sweep["points"], variant, "concurrency")
        summaries[variant] = throughput.capacity(own, settings["limits"]["ttft_ms"]) | summary
    assert sweep["hardware"] in section.text
    assert f"limits are {settings['limits']['ttft_ms']:,g} ms" in section.text

    def at(variant, **level):
        return next(
            p for p in sweep["points"] if {"variant": variant, **level}.items() <= p.items()
        )

    for row, (variant, summary) in zip(
        section.table("How much load it takes"), summaries.items(), strict=True
    ):
        fastest = max(
            p[SPEED]["median"]
            for p in sweep["points"]
            if p["variant"] == variant and "concurrency" in p
        )
        assert_shows(row.pop("Fastest").split(" ", 2)[2], fastest)
        name, *cells, weights = row.values()
        assert name == variant
        assert_shows(weights, *filter(None, (summary["weights_bytes"], summary["bytes_saved"])))
        kinds = {"plateau": SPEED, "slo": "ttft_p99_ms", "best_goodput": "goodput"}
        for cell, (kind, figure) in zip(cells, kinds.items(), strict=True):
            if x := summary[f"{kind}_concurrency"]:
                assert_shows(cell, x, at(variant, concurrency=x)[figure]["median"])
            else:
                assert cell.startswith("Not reached" if kind == "plateau" else "none")

        points = [p for p in sweep["points"] if p["variant"] == variant]
        for row, point in zip(section.table(f"Every level: {variant}"), points, strict=True):
            kind = "rate" if "rate" in point else "concurrency"
            assert_shows(row["Load"], point[kind])
            assert_shows(
                row["Requests"], max(settings["requests"], 1.5 * point.get("concurrency", 0))
            )
            columns = {"Tokens/s": SPEED, "Goodput": "goodput", "Right goodput": "correct_goodput"}
            columns["Time a token p99 (ms)"] = "time_per_token_p99_ms"
            columns |= {f"TTFT p{p} (ms)": f"ttft_p{p}_ms" for p in (50, 99)}
            for column, figure in columns.items():
                assert_shows(row[column], *point[figure].values())
            assert_shows(row["Accuracy"], *(x["median"] for x in with_interval(point, "accuracy")))
            if variant != "default":
                old, new = (
                    p[SPEED]["median"] for p in (at("default", **{kind: point[kind]}), point)
                )
                assert_shows(row["Against the default"], new / old - 1, old, new)

        drawn = [("concurrency", x) for x in (SPEED, "ttft_p99_ms", "goodput")]
        for chart, (kind, figure) in zip(
            section.charts, [*drawn, ("rate", "ttft_p50_ms")], strict=True
        ):
            line, own = chart.lines[variant], [p for p in points if kind in p]
            assert line["x"] == chart.encoding["x"]["axis"]["values"] == [p[kind] for p in own]
            for field, key in {"y": "median", "low": "min", "high": "max"}.items():
                assert line[field] == pytest.approx([p[figure][key] for p in own], rel=1e-6)

    levels = [p["concurrency"] for p in sweep["points"] if "concurrency" in p]
    for row in section.table("Changes from the default"):
        variant, *at_fastest, speed, served, ttft, accuracy = row.values()
        summary = summaries[variant]
        for cell, whose in zip(at_fastest, ("default", variant), strict=True):
            level = summaries[whose]["fastest_concurrency"]
            old, new = (at(x, concurrency=level)[SPEED]["median"] for x in ("default", variant))
            assert_shows(cell, new / old - 1, old, new, level)
        both = [at(x, concurrency=max(levels))[SPEED]["median"] for x in ("default", variant)]
        assert_shows(speed, (summary["speedup_at_32"] or both[1] / both[0]) - 1, *both)
        assert_shows(served.split()[0], summary["throughput_change_pct"] / 100)
        assert_shows(ttft.split()[0], summary["ttft_change_pct"] / 100)
        rates = [summaries[each]["accuracy"] for each in ("default", variant)]
        assert_shows(accuracy, 100 * summary["accuracy_change"], *rates, settings["requests"])
        assert ("beyond" not in accuracy) == summary["accuracy_overlaps"]
        assert all("noise" in cell for cell in (speed, served, ttft, accuracy))
