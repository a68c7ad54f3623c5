#!/usr/bin/env python3
"""Draws a chart from the JSON of gemv_kernel_bench, or from the sweep in that of service.py."""

import argparse
import json
import math
from pathlib import Path

import matplotlib  # type: ignore[import-untyped, import-not-found, unused-ignore]
from matplotlib import axes, figure, ticker
from programs import Json

OURS, FLOOR = "#0072b2", "#777777"
OTHERS = ("#d55e00", "#009e73", "#cc79a7", "#e69f00")
SERVERS = {
    "gemvd": ("gemvd", OURS),
    "unbatched": ("gemvd --max_batch=1", OTHERS[0]),
    "echo": ("bare gRPC echo", FLOOR),
}


def draw_kernels(plot: axes.Axes, rows: list[Json]) -> None:
    """Time against vectors, for the first shape."""
    shapes = [f"{row['m']}x{row['k']}x{row['l']}" for row in rows]
    rows = [row for row, shape in zip(rows, shapes) if shape == shapes[0]]
    counts = [row["n"] for row in rows]
    rivals = sorted({name for row in rows for name in row.get("rivals_us", {})})
    for index, name in enumerate(rivals):
        times = [row.get("rivals_us", {}).get(name, float("nan")) for row in rows]
        plot.plot(counts, times, "o-", color=OTHERS[index % len(OTHERS)], label=name)
    plot.plot(counts, [row["us"] for row in rows], "o-", color=OURS, label="gemvd")
    plot.plot(counts, [row["read_us"] for row in rows], ":", color=FLOOR, label="only reading")
    plot.set_title(f"{shapes[0]} on {rows[0]['device']}")
    plot.set(xlabel="vectors", ylabel="time, us", xscale="log", xticks=counts, ylim=(0, None))
    plot.xaxis.set_minor_locator(ticker.NullLocator())


def draw_sweep(plot: axes.Axes, report: Json) -> None:
    """Latency against throughput, of the runs that kept to their rate."""
    sweep = [
        run
        for run in report["runs"]
        if run["label"] == "sweep"
        and math.isclose(run["requests_per_second"], run["rate"], rel_tol=0.05)
    ]
    if not sweep:
        raise SystemExit("the JSON has no sweep; run service.py with the case `sweep`")
    for server, (name, colour) in SERVERS.items():
        runs = [run for run in sweep if run["server"] == server]
        rates = [run["vectors_per_second"] for run in runs]
        for percentile, style in (("p50", "o-"), ("p99", ".:")):
            latencies = [run[f"{percentile}_us"] for run in runs]
            plot.plot(rates, latencies, style, color=colour, label=f"{name}, {percentile}")
    plot.set_title(f"{sweep[0]['m']}x{sweep[0]['k']} on {report['device']}, streams at fixed rates")
    plot.set(xlabel="vectors a second, one in a message", ylabel="latency, us", yscale="log")
    plot.set_xlim(left=0)
    plot.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    plot.yaxis.set_minor_formatter(ticker.NullFormatter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.json.read_text())

    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gemvd"})
    chart = figure.Figure(figsize=(8, 4.5), layout="constrained")
    plot = chart.add_subplot()
    if isinstance(report, list):
        draw_kernels(plot, report)
    else:
        draw_sweep(plot, report)
    for axis in (plot.xaxis, plot.yaxis):
        axis.set_major_formatter("{x:,.0f}")
    plot.grid(alpha=0.25)
    plot.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    chart.savefig(arguments.svg, metadata={"Date": None})


if __name__ == "__main__":
    main()
