"""Tables and the time-to-quality curve from the files that `python -m bench` writes.

`python -m bench.report FILE... [--curve PNG]` prints Markdown. A run's folder adds its validation curve.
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
    axes.set(xlabel="Seconds of training", ylabel="PSNR on held-out pixels (dB)")
    axes.grid(alpha=0.3)
    axes.legend()
    plot.savefig(path, dpi=110)


def of_run(folder):
    manifest = json.loads((folder / "run.json").read_bytes())
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {
        "label": manifest["config"]["method"],
        "scene": f"{Path(manifest['scene'] or 'built-in').name}, downscale {manifest['config']['downscale']}",
        "backend": "{device}, {precision}".format(**manifest["history"][-1]),
        "curve": [{"seconds": x["seconds"], "psnr": x["val_psnr"]} for x in lines if "val_psnr" in x],
    }


def main(files: tyro.conf.Positional[list[Path]], curve: Path | None = None):
    every = [of_run(file) for file in files if file.is_dir()]
    for file in filter(Path.is_file, files):
        record = json.loads(file.read_bytes())
        figures = [figure for part in record["parts"].values() for figure in part["figures"]]
        print(f"{record['machine']}\n\n{table(figures)}\n")
        every += figures
    if curve:
        draw(every, curve)


if __name__ == "__main__":
    tyro.cli(main)
