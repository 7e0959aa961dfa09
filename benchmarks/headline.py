"""Draw the README's plot and print its table, from the results of `fedling bench bandwidth`.

python benchmarks/headline.py PLOT.png RESULTS_FOLDER...
"""

import statistics
import sys
from pathlib import Path

import msgspec
from matplotlib.figure import Figure

from fedling.firmware_sim.benchmarks.bandwidth import Comparison
from fedling.firmware_sim.benchmarks.methods import OURS
from fedling.firmware_sim.benchmarks.results import draw
from fedling.foundation import byte_size


class Results(msgspec.Struct):
    comparisons: list[Comparison]


def main(plot: Path, *folders: Path) -> None:
    figure, gains = Figure((11, 6.4), layout="constrained"), []
    for axes, folder in zip(figure.subplots(2, -(-len(folders) // 2)).flat, folders, strict=False):
        (comparison,) = msgspec.json.decode((folder / "results.json").read_bytes(), type=Results).comparisons
        draw(axes, comparison)
        savings = {result.method: comparison.saving(result) or 0 for result in comparison.results}
        ours = next(result for result in comparison.results if result.method == OURS)
        best = max(savings.keys() - {OURS}, key=savings.__getitem__)
        gains.append(savings[OURS] / savings[best])
        axes.set(title=f"{folder.name}: {savings[OURS]:.0f} times fewer", xlabel="MB, up and down")
        axes.spines[["top", "right"]].set_visible(False)
        cells = [
            byte_size(ours.curve[-1].bytes),
            savings[OURS],
            comparison.saving(ours, first_download=False),
        ]
        print(folder.name, *cells, best, savings[best], sep=" | ")
    lines = [line for line in figure.axes[0].lines if not str(line.get_label()).startswith("_")]
    labels = [str(line.get_label()).partition(" (")[0] for line in lines]
    figure.legend(lines, labels, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(plot, dpi=90, metadata={"Software": None})
    print(f"Beside the best baseline, geometric mean: {statistics.geometric_mean(gains):.2f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
