"""The packer on MiniMalloc's instances: python -m tools.benchmarks.packing FOLDER

Each file is named `<name>.<capacity>.csv`, and has the columns `lower`, `upper` and `size`.
"""

import csv
import statistics
import sys
import time
from pathlib import Path

from graphc.plan.packer import Item, pack


def main(folder):
    ratios = []
    for path in sorted(Path(folder).glob("*.csv")):
        with path.open() as file:
            items = [Item(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]
        start = time.perf_counter()
        height = max(offset + item.size for offset, item in zip(pack(items), items, strict=True))
        ratios.append(height / int(path.name.split(".")[1]))
        print(
            f"{path.name}: {len(items)} buffers, {ratios[-1]:.3f}x capacity, {time.perf_counter() - start:.1f} s",
            flush=True,
        )
    print(f"mean {statistics.mean(ratios):.3f}x")


if __name__ == "__main__":
    main(sys.argv[1])
