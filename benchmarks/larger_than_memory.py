"""Fit a clustered logistic model to Parquet files that the workers cannot hold.

python benchmarks/larger_than_memory.py [--rows 1e7 3e7 1e8] [--workers 2] [--memory 0.9]

The files go in a temporary folder, which is removed. 10⁸ rows take about 7.5 GB there.
"""

import argparse
import shutil
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from distributed import Client, LocalCluster
from scipy.special import expit

import esteq

ROWS_PER_FILE = 500_000
CLUSTERS = 10_000
SLOPES = np.linspace(-0.4, 0.4, 9)
NAMES = [f"x{i}" for i in range(len(SLOPES))]
BYTES_PER_ROW = 8 * len(SLOPES) + 4


def write(number, folder):
    rng = np.random.default_rng(number)
    X = rng.standard_normal((ROWS_PER_FILE, len(SLOPES)))
    site = rng.integers(CLUSTERS, size=ROWS_PER_FILE, dtype=np.int32)
    shock = 0.5 * np.random.default_rng(2**40).standard_normal(CLUSTERS)
    y = (rng.random(ROWS_PER_FILE) < expit(X @ SLOPES + shock[site])).astype(np.int8)
    path = Path(folder) / f"{number:05}.parquet"
    pd.DataFrame(X, columns=NAMES).assign(y=y, site=site).to_parquet(
        path, compression=None, use_dictionary=False
    )
    return path


@contextmanager
def peak_memory(*groups):
    """Yields a list that ends up with the most bytes that each group of processes held together."""
    peaks, done = [0] * len(groups), threading.Event()

    def watch():
        while not done.wait(0.05):
            for place, group in enumerate(groups):
                peaks[place] = max(peaks[place], sum(process.memory_info().rss for process in group))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def measure(client, paths, limit):
    workers = [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]
    with peak_memory(workers, [psutil.Process()]) as peaks:
        begin = time.perf_counter()
        fit = esteq.glm(f"y ~ {' + '.join(NAMES)}", dd.read_parquet(paths), family="binomial", cluster="site")
        seconds = time.perf_counter() - begin
    size = sum(path.stat().st_size for path in paths)
    return (
        f"| {fit.nobs:,} | {size / 1e9:.2f} GB | {size / limit:.1f} | {fit.passes} | {seconds:.1f} s "
        f"| {1e9 * seconds / fit.nobs:.0f} ns | {peaks[0] / 1e9:.2f} GB | {peaks[1] / 1e9:.2f} GB |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, nargs="+", default=[1e7, 3e7, 1e8])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory", type=float, default=0.9, help="each worker's limit, in GB")
    options = parser.parse_args()
    if shutil.disk_usage(tempfile.gettempdir()).free < 1.2 * BYTES_PER_ROW * max(options.rows):
        parser.error("The temporary folder has too little room. Set TMPDIR, or ask for fewer rows.")
    files = [max(1, round(rows / ROWS_PER_FILE)) for rows in options.rows]
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            n_workers=options.workers,
            threads_per_worker=1,
            memory_limit=int(options.memory * 1e9),
            host="127.0.0.1",
            dashboard_address=None,
            local_directory=folder,
        ) as cluster,
        Client(cluster) as client,
    ):
        paths = client.gather(client.map(write, range(max(files)), folder=folder))
        limit = options.workers * options.memory * 1e9
        measure(client, paths[: 2 * options.workers], limit)  # so that imports are not timed
        print(
            "| Rows | Parquet | × workers' memory | Passes | Time | Per row | Peak, workers | Peak, client |"
        )
        print("|--:" * 8 + "|")
        for count in files:
            print(measure(client, paths[:count], limit), flush=True)


if __name__ == "__main__":
    main()
