#!/usr/bin/env python3
"""Measures search from Python, against a gemvd that it starts on loopback.

`gpu` times a large table beside PyTorch in this process, then masks and appends. It needs torch.
`cpu` compares time, memory and recall with faiss on real embeddings. It needs faiss-cpu.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from programs import BenchmarkError, serving

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "client" / "python"))

import gemvd_client  # noqa: E402
from gemvd_client import Client, Index  # noqa: E402

Array = NDArray[Any]
# From queries and k to the rows found.
Search = Callable[[Array, int], Array]

APPENDED_ROWS = 100
APPENDS_PER_SECOND = 50


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(dest="mode", required=True)
    gpu, cpu = modes.add_parser("gpu"), modes.add_parser("cpu")
    build = Path(os.environ.get("GEMVD_BUILD_DIR", ROOT / "build"))
    for mode, rows, seconds in ((gpu, 4_000_000, 0.3), (cpu, 200_000, 2)):
        mode.add_argument("--bin", type=Path, default=build / "bin", help="the folder with gemvd")
        mode.add_argument("--scratch", type=Path, help="where the store goes: a real disk")
        mode.add_argument("--rows", type=int, default=rows, help="of the table that is timed")
        mode.add_argument("--seconds", type=float, default=seconds, help="for each median")
    gpu.add_argument("--dimension", type=int, default=768, help="a multiple of 16")
    gpu.add_argument("--device", default="cuda", help="for both gemvd and PyTorch")
    cpu.add_argument("embeddings", type=Path, help="a .npy file, such as embeddings.py makes")
    cpu.add_argument("--queries", type=int, default=1000, help="embeddings that are held out")
    cpu.add_argument("--threads", type=int, default=1, help="for both gemvd and faiss")
    return parser.parse_args()


@contextlib.contextmanager
def gemvd(args: argparse.Namespace, device: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=args.scratch) as store:
        flags = (f"--store={store}", "--metrics_listen=127.0.0.1:0", "--log_format=json")
        with serving(args.bin / "gemvd", *flags, f"--device={device}") as address:
            yield address


def timings_us(call: Callable[[], object], seconds: float, pause: float = 0) -> Array:
    """Of at least five calls, after two that warm up."""
    times: list[float] = []
    call(), call()
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 5:
        call()
        times.append(time.perf_counter() - start)
        if times[-1] < pause:
            time.sleep(pause - times[-1])
    return np.array(times) * 1e6


def median_us(call: Callable[[], object], seconds: float) -> float:
    return float(np.median(timings_us(call, seconds)))


def medians_in_turns_us(
    first: Callable[[], object], second: Callable[[], object], seconds: float
) -> tuple[float, float]:
    """A GPU's clock changes under a long load, so the two take turns call by call."""
    turns = itertools.cycle((first, second))
    times = timings_us(lambda: next(turns)(), seconds)
    return float(np.median(times[::2])), float(np.median(times[1::2]))


def random_rows(rows: int, k: int, seed: int) -> tuple[Array, Array]:
    """Any codes, and scales from 1/8 to 1/2. Quantizing would take far longer."""
    words = np.random.PCG64(seed).random_raw
    codes = words(rows * k // 16).view(np.uint8).reshape(rows, -1)
    scales = words(rows * k // 128 + 1).view(np.uint8)[: rows * k // 16].reshape(rows, -1)
    return codes, scales & 0x0F | 0x20


def pytorch_search(codes: Array, scales: Array, device: str) -> Callable[[Array, int], Any]:
    """Over the same values in FP16. Queries and results are on the host, as they are for gemvd."""
    import torch

    every_byte = np.arange(256, dtype=np.uint8).reshape(32, 8)
    pairs = gemvd_client.dequantize(every_byte, np.full((32, 1), 0x38, np.uint8)).reshape(256, 2)
    pairs_there = torch.from_numpy(pairs).to(device, torch.float16)
    table = torch.empty(len(codes), codes.shape[1] * 2, dtype=torch.float16, device=device)
    for first in range(0, len(codes), 1 << 18):
        rows = slice(first, first + (1 << 18))
        values = pairs_there[torch.from_numpy(codes[rows]).to(device).long()]
        units = torch.from_numpy(scales[rows]).to(device).view(torch.float8_e4m3fn).half()
        table[rows] = (values.view(*units.shape, 16) * units[..., None]).flatten(1)

    def search(queries: Array, k: int) -> Any:
        values, rows = (torch.from_numpy(queries).to(device) @ table.T).topk(k)
        return values.cpu().numpy(), rows.cpu().numpy()

    return search


def append_times_us(address: str, weight_id: str, k: int, seconds: float) -> Array:
    rows = random_rows(APPENDED_ROWS, k, seed=1)
    with Client(address) as client:
        append = functools.partial(client.update_rows_nvfp4, weight_id, *rows, 1)
        return timings_us(append, seconds, pause=1 / APPENDS_PER_SECOND)


def report(case: str, us: float, other: str = "", other_us: float = 0) -> None:
    beside = f"{us / other_us:6.2f} x {other} ({other_us:,.0f} us)" if other else ""
    print(f"{case:<44}{us:>9,.0f} us {beside}", flush=True)


def run_gpu(args: argparse.Namespace) -> None:
    rows, k, seconds = args.rows, args.dimension, args.seconds
    rng = np.random.default_rng(0)
    queries = rng.standard_normal((256, k)).astype(np.float16)
    # Appends come from another process, so that searches do not wait for Python's lock.
    writer = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with gemvd(args, args.device) as address, Client(address) as client, writer:
        codes, scales = random_rows(rows, k, seed=0)
        with ThreadPoolExecutor() as pool:
            # With metadata, as an Index has, the first append need not convert the stored file.
            upload = functools.partial(client.upload_nvfp4, metadata={"index.metric": "ip"})
            uploads = [
                pool.submit(upload, name, codes[:count], scales[:count])
                for name, count in (("table", rows), ("tenth", rows // 10), ("run", rows // 100))
            ]
            pytorch = pytorch_search(codes, scales, args.device)
            for finished in uploads:
                finished.result()

        def search(count: int, mask: object = None, table: str = "table") -> gemvd_client.TopK:
            return client.gemv(table, queries[:count], top_k=100, row_masks=mask)

        device_name = client.get_server_info().device_name
        print(f"Top 100 of {rows:,} x {k} on {device_name}; medians", flush=True)
        for count in (1, 8, 64, 256):
            theirs = functools.partial(pytorch, queries[:count], 100)
            if not np.allclose(search(count).values, theirs()[0], rtol=0.01):
                raise BenchmarkError(f"gemvd and PyTorch disagree on {count} queries")
            us = median_us(functools.partial(search, count), seconds)
            report(f"queries: {count}", us, "PyTorch FP16", median_us(theirs, seconds))

        run = np.zeros(rows, np.bool_)
        run[rows // 2 :][: rows // 100] = True
        for name, mask in (("a random half", rng.random(rows) < 0.5), ("a run of 1%", run)):
            packed = np.packbits(mask, bitorder="little").tobytes()
            forms = {"RowMask": gemvd_client.RowMask(mask), "bytes": packed, "booleans": mask}
            for count, form in itertools.product((1, 64), forms):
                masked = functools.partial(search, count, forms[form])
                if not mask[masked().rows].all():
                    raise BenchmarkError(f"a row outside {name} was returned")
                us, none = medians_in_turns_us(masked, functools.partial(search, count), seconds)
                report(f"queries: {count}, {name}, {form}", us, "no mask", none)
        for count in (1, 64):
            alone = functools.partial(search, count, table="run")
            us, none = medians_in_turns_us(alone, functools.partial(search, count), seconds)
            report(f"queries: {count}, 1% as a table of its own", us, "the whole", none)

        def appends(weight_id: str, seconds: float) -> Any:
            return writer.submit(append_times_us, address, weight_id, k, seconds)

        small, large = (np.median(appends(w, 2 * seconds).result()) for w in ("tenth", "table"))
        report(f"appending {APPENDED_ROWS} rows", large, f"that to {rows // 10:,} rows", small)
        quiet = timings_us(functools.partial(search, 1), 6 * seconds)
        appending = appends("table", 6 * seconds)
        busy = timings_us(functools.partial(search, 1), 6 * seconds)
        case = f"p99 of 1 query, during {len(appending.result())} appends"
        report(case, np.percentile(busy, 99), "without", np.percentile(quiet, 99))


def faiss_index(description: str, table: Array, metric: str) -> tuple[Search, float]:
    """A search, and the bytes that it scans for each row."""
    import faiss

    kind = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
    index = scanned = faiss.index_factory(table.shape[1], description, kind)
    if description.endswith("RFlat"):
        index.k_factor, scanned = 4, faiss.downcast_index(index.base_index)
    index.train(table)
    index.add(table)

    def search(queries: Array, k: int) -> Any:
        # Left to itself, Flat would do without its BLAS for a batch this small, and be slower.
        faiss.cvar.distance_compute_blas_threshold = 0 if len(queries) > 1 else 1 << 30
        return index.search(queries, k)[1]

    return search, scanned.code_size


def gemvd_index(
    client: Client, search_scales: bool, reranks: bool, table: Array, metric: Any
) -> tuple[Search, float]:
    options: dict[str, Any] = {"vectors": table, "search_scales": search_scales, "replace": True}
    index = Index.create(client, "table", table.shape[1], metric, **options)
    rerank = table if reranks else None
    row_bytes = client.get_server_info().resident_bytes / len(table)
    return lambda queries, k: index.search(queries, k, rerank=rerank).rows, row_bytes


def recall(found: Array, exact: Array) -> float:
    return float((exact[:, :, None] == found[:, None, :]).any(axis=2).mean())


def run_cpu(args: argparse.Namespace) -> None:
    import faiss

    # gemvd inherits this, and starts a thread for each CPU.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    faiss.omp_set_num_threads(args.threads)
    queries, real = np.split(np.load(args.embeddings).astype(np.float32), [args.queries])
    # A scan's time hardly depends on the values, so the timed table repeats them, shuffled.
    rng = np.random.default_rng(0)
    copies = [real[:, rng.permutation(real.shape[1])] for _ in range(args.rows // len(real))]
    timed = np.ascontiguousarray(np.concatenate([real, *copies])[: args.rows])
    products = queries.astype(np.float64) @ real.T
    half_squares = np.square(real, dtype=np.float64).sum(axis=1) / 2
    exact = {"ip": np.argsort(-products)[:, :10], "l2": np.argsort(half_squares - products)[:, :10]}

    with gemvd(args, "cpu") as address, Client(address) as client:
        indexes: dict[str, Callable[[Array, str], tuple[Search, float]]] = {
            "faiss Flat": functools.partial(faiss_index, "Flat"),
            "faiss SQ4": functools.partial(faiss_index, "SQ4"),
            "faiss SQ4, reranked": functools.partial(faiss_index, "SQ4,RFlat"),
            "gemvd, usual scales": functools.partial(gemvd_index, client, False, False),
            "gemvd": functools.partial(gemvd_index, client, True, False),
            "gemvd, reranked": functools.partial(gemvd_index, client, True, True),
        }
        print(f"faiss {faiss.__version__}, {client.get_server_info().device_name}")
        print(f"Recall at 10 of {len(queries):,} queries in {len(real):,} x {real.shape[1]}")
        print(f"Median time of the top 10 in {len(timed):,} rows; threads: {args.threads}")
        line = "{:<20} {:>9} {:>9} {:>11} {:>11} {:>14}"
        print(
            line.format(
                "", "recall ip", "recall l2", "bytes a row", "1 query, ms", "64 queries, ms"
            )
        )
        for name, make in indexes.items():
            recalls = [recall(make(real, m)[0](queries, 10), rows) for m, rows in exact.items()]
            search, row_bytes = make(timed, "ip")
            calls = (functools.partial(search, queries[:count], 10) for count in (1, 64))
            times = [f"{median_us(call, args.seconds) / 1000:.1f}" for call in calls]
            print(line.format(name, *(f"{r:.3f}" for r in recalls), f"{row_bytes:.0f}", *times))


if __name__ == "__main__":
    arguments = parse_arguments()
    try:
        (run_gpu if arguments.mode == "gpu" else run_cpu)(arguments)
    except (BenchmarkError, gemvd_client.GemvdError, OSError) as error:
        sys.exit(f"search.py: {error}")
