"""Tables and the time-to-quality curve from the files that `python -m bench` writes.

`python -m bench.report FILE... [--curve PNG]` prints Markdown.
"""

import json
from pathlib import Path

import tyro


def table(figures):
    rows = ["| Benchmark | Median | Quartiles apart | Peak memory |", "|---|---|---|---|"]
    for figure in figures:
        if "curve" not in figure:
            peak = f"{figure['peak_bytes'] / 1e9:.2f} GB" if "peak_bytes" in figure else ""
            seconds, spread = figure.get("seconds", figure["median"]), figure["iqr"] / figure["median"]
            rows.append(f"| `{figure['name']}` | {1000 * seconds:,.1f} ms | {spread:.0%} | {peak} |")
    return "\n".join(rows)


def draw(figures, path):
    from matplotlib.figure import Figure

    plot = Figure(figsize=(6, 3.4), layout="constrained")
    axes = plot.subplots()
    for figure in figures:
        if curve := figure.get("curve"):
            axes.plot(*zip(*((p["seconds"], p["psnr"]) for p in curve)), marker="o", label=figure["label"])
            axes.set_title(f"{figure['scene']}\n{figure['backend']}", fontsize=8)
    axes.set(xlabel="Seconds of training", ylabel="PSNR on three test views (dB)")
    axes.grid(alpha=0.3)
    axes.legend()
    plot.savefig(path, dpi=110)


def main(files: tyro.conf.Positional[list[Path]], curve: Path | None = None):
    every = []
    for file in files:
        record = json.loads(file.read_bytes())
        figures = [figure for part in record["parts"].values() for figure in part["figures"]]
        print(f"{record['machine']}\n\n{table(figures)}\n")
        every += figures
    if curve:
        draw(every, curve)


if __name__ == "__main__":
    tyro.cli(main)
