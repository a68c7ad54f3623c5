#!/usr/bin/env python3
"""Times a layer of experts from Python, against a gemvd that it starts on loopback.

The baseline is PyTorch's BF16 grouped_mm in this process, from arrays on the host to another, as
gemvd's calls are. It then compares many clients of one token each with one client of as many.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from programs import BenchmarkError, serving

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "client" / "python"))
from gemvd_client import Block, Client, GemvdError  # noqa: E402

ROUNDS = 3
# Calls take turns among this many routings, so that none finds its experts in the GPU's L2.
ROUTINGS = 32
CLIENTS = 16
CLIENT_ROUNDS = 5
MARGIN_SECONDS = 0.03

Array = NDArray[Any]
# From the tokens, their experts and their weights to the results.
Call = Callable[[Array, Array, Array], object]


class Layer(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    slots: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    def block(self) -> Block:
        return Block(f"{self}/up", f"{self}/down", gating="halves", activation="silu")

    def inputs(self, tokens: int, skewed: bool, seed: int = 0) -> Iterator[tuple[Array, ...]]:
        """Without end. If skewed, expert e is chosen in proportion to 1 / (e + 1)."""
        random = np.random.default_rng(seed)
        odds = 1 / np.arange(1, self.experts + 1) if skewed else np.ones(self.experts)
        x = random.standard_normal((tokens, self.hidden)).astype(np.float16)
        weights = np.full((tokens, self.slots), 1 / self.slots, np.float32)
        arrivals = random.exponential(1 / odds, (ROUTINGS, tokens, self.experts))
        routings = np.argsort(arrivals)[..., : self.slots].copy()
        return itertools.cycle([(x, indices, weights) for indices in routings])


def upload(client: Client, layer: Layer) -> None:
    shapes = {
        "up": (2 * layer.intermediate, layer.hidden),
        "down": (layer.hidden, layer.intermediate),
    }
    for name, (m, k) in shapes.items():
        codes = np.random.default_rng(m).integers(0, 256, (m, k // 2), np.uint8)
        stack = np.tile(codes, (layer.experts, 1, 1))
        ones = np.full((layer.experts, m, k // 16), 0x38, np.uint8)
        client.upload_nvfp4(f"{layer}/{name}", stack, ones, 0.3 * k**-0.5)


def gemvd_call(client: Client, layer: Layer) -> Call:
    block = layer.block()
    return lambda x, indices, weights: client.feed_forward(block.routed(indices, weights), x)


def pytorch_call(layer: Layer, device: str) -> Call:
    import torch

    def weight(m: int, k: int) -> Any:
        values = torch.randn(layer.experts, m, k, dtype=torch.bfloat16, device=device)
        return values.mul_(k**-0.5).transpose(1, 2)

    up = weight(2 * layer.intermediate, layer.hidden)
    down = weight(layer.hidden, layer.intermediate)
    grouped_mm = getattr(torch.nn.functional, "grouped_mm", torch._grouped_mm)
    numbers = torch.arange(layer.experts, device=device)

    def call(*arrays: Array) -> Any:
        x, indices, weights = (torch.from_numpy(array).to(device) for array in arrays)
        experts, order = indices.flatten().sort()
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        gates, ups = grouped_mm(x.bfloat16()[order // layer.slots], up, offs=ends).chunk(2, -1)
        results = grouped_mm(torch.nn.functional.silu(gates) * ups, down, offs=ends)
        by_token = torch.empty_like(results).index_copy_(0, order, results).view(*indices.shape, -1)
        return (by_token * weights[..., None]).sum(1).half().cpu().numpy()

    return call


def medians(calls: list[Call], inputs: Iterator[tuple[Array, ...]], seconds: float) -> list[float]:
    """Each call's median in microseconds. They take turns, so that all meet the same drift."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples):
            if not np.isfinite(np.asarray(call(*next(inputs)))).all():
                raise BenchmarkError("a result is not finite")
            end = time.perf_counter() + seconds / ROUNDS
            while (start := time.perf_counter()) < end:
                call(*next(inputs))
                times.append(time.perf_counter() - start)
    return [1e6 * statistics.median(times) for times in samples]


def tokens_a_second(
    address: str, layers: list[Layer], seconds: float, barrier: Any, number: int
) -> Array:
    """One client's, by layer, round, and whether all clients call or only the first."""
    rates = np.zeros((len(layers), CLIENT_ROUNDS, 2))
    # Opening or closing a channel pins or unpins memory, which stalls the GPU for the others.
    with Client(address) as client:
        for place in np.ndindex(*rates.shape):
            layer, alone = layers[place[0]], place[2]
            tokens = CLIENTS if alone else 1
            call, inputs = gemvd_call(client, layer), layer.inputs(tokens, False, seed=number)
            call(*next(inputs))
            barrier.wait(60)
            # All begin before the count does, and go on until after it.
            start = time.perf_counter() + MARGIN_SECONDS
            end = start + seconds
            calls = 0
            while not (alone and number) and (now := time.perf_counter()) < end + MARGIN_SECONDS:
                call(*next(inputs))
                calls += start <= now < end
            rates[place] = calls * tokens / seconds
            barrier.wait(60)
    return rates


def compare_clients(address: str, layers: list[Layer], seconds: float) -> None:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(CLIENTS, context) as pool:
        run = functools.partial(tokens_a_second, address, layers, seconds, manager.Barrier(CLIENTS))
        rates = np.sum(list(pool.map(run, range(CLIENTS))), axis=0)
    if rates.min() * seconds < 10 * CLIENTS:
        raise BenchmarkError("too few calls to compare clients by; raise --seconds")
    for layer, (many, one) in zip(layers, np.median(rates, axis=1)):
        print(
            f"{layer}: {CLIENTS} clients of 1 token reach {many:,.0f} tokens/s, "
            f"{many / one:.0%} of one client of {CLIENTS} ({one:,.0f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    build = os.environ.get("GEMVD_BUILD_DIR", ROOT / "build")
    add("--build", type=Path, default=build, help="the build folder")
    add("--device", default="cuda", help="for both gemvd and PyTorch")
    add("--layers", default="2048x768x128x8,7168x2048x64x8", help="as gemv_feed_forward_bench's")
    add("--tokens", default="1,16,64", help="numbers of tokens")
    add("--seconds", type=float, default=0.3, help="for each figure")
    add("--no_pytorch", action="store_true", help="leaves out the baseline")
    options = parser.parse_args()
    layers = [Layer(*map(int, text.split("x"))) for text in options.layers.split(",")]
    flags = [f"--device={options.device}", "--metrics_listen=off", "--log_format=json"]
    with (
        tempfile.TemporaryDirectory(prefix="gemvd-") as store,
        serving(options.build / "bin/gemvd", f"--store={store}", *flags) as address,
        Client(address) as client,
    ):
        print(f"{client.get_server_info().device_name}, {client.get_transport()}, in microseconds")
        print("H x I x E x K    routing tokens     gemvd   PyTorch  ratio")
        for layer in layers:
            upload(client, layer)
            calls = [gemvd_call(client, layer)]
            calls += [] if options.no_pytorch else [pytorch_call(layer, options.device)]
            for routing, tokens in itertools.product(
                ("uniform", "skewed"), options.tokens.split(",")
            ):
                inputs = layer.inputs(int(tokens), skewed=routing == "skewed")
                ours, *theirs = medians(calls, inputs, options.seconds)
                baseline = "".join(f" {us:9.0f} {ours / us:6.2f}" for us in theirs)
                print(f"{layer!s:16} {routing:7} {tokens:>6} {ours:9.0f}{baseline}", flush=True)
        compare_clients(address, layers, options.seconds)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, GemvdError, OSError) as error:
        sys.exit(f"feed_forward.py: {error}")
