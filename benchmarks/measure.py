"""Times moe_dispatch beside its peers and the hardware floor, on one Hopper GPU.

Each figure is one whole expert layer (sort, quantize, two GEMMs, activation, combine) in
microseconds: the median of CUDA-graph replays, contenders taking turns. A graph holds
several calls with different routings, so weights come from memory, not from L2.
`eager_us` is the same call without a graph, Python included; `peak_mb` is what one call
allocates, its output included. `sustained_us` is `us` once the card has been busy for a
while and is at its power limit, as in a long prefill.
"""

import argparse
import csv
import functools
import itertools
import os
import statistics
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import other_peers
import peers
import score
import torch
from workloads import TOKENS, WORKLOADS, floor_us, make_batch, make_weights, true_output

import moe_dispatch

ROUNDS = 7
SUSTAINED_FROM_TOKENS = 1024
SUSTAINED_US = 250_000
MOST_SLOWING = 1.25  # Sustained load has slowed no peer more, so one this far behind the best is timed only in bursts.
# Marlin builds two modules, of about two minutes each. Colonels spreads half an hour over the cores.
COMPILE_SECONDS = max(400, 4000 // os.cpu_count())
NAMED_ONLY = ("flashinfer_cute_dsl",)  # It needs a newer CuTe DSL than SonicMoE takes, so it runs apart.
CONTENDING = 1.05  # a peer that is never this close to the best in the baseline runs only when named


def int4_groups(weight, symmetric):
    """Returns what a GPTQ checkpoint holds, or with zero points an AWQ one."""
    groups = weight.unflatten(-1, (-1, 128))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scale = (2 * high.maximum(-low) if symmetric else high - low) / 15
    zero = torch.full_like(scale, 8) if symmetric else (-low / scale).round().clamp(0, 15)
    nibbles = (groups / scale + zero).round().clamp(0, 15).to(torch.uint8).flatten(-2)
    return moe_dispatch.QuantizedTensor(
        nibbles[..., ::2] | nibbles[..., 1::2] << 4, scale.squeeze(-1), moe_dispatch.Format("int4", (1, 128)),
        dtype=weight.dtype, zero_points=None if symmetric else (zero.squeeze(-1) - 8).to(torch.int8),
    )  # fmt: skip


def ours(backend, bf16_as=None):
    def build(w, w13, w2):
        if w.quant in ("gptq", "awq"):
            w13, w2 = (int4_groups(weight, symmetric=w.quant == "gptq") for weight in (w13, w2))
        ids = torch.arange(w.experts * w.ranks, device="cuda", dtype=torch.int32)
        expert_map = ids.where(ids < w.experts, -1) if w.ranks > 1 else None
        weights = moe_dispatch.ExpertWeights(w13, w2, activation=w.activation, expert_map=expert_map)
        quant = {"bf16": bf16_as, "gptq": None, "awq": None}.get(w.quant, w.quant)
        if quant:
            weights = weights.quantize(w.stored_as or quant, group_size=w.group_size).quantize(quant)
        weights = weights.prepare(backend)
        return lambda hidden, scores, ids: moe_dispatch.run(
            hidden, weights, (scores, ids), quant=quant, backend=backend
        )

    return build


def contends(name, who):
    if who in NAMED_ONLY:
        return False
    cells = [rows for (workload, _), rows in score.baseline().items() if workload == name and who in rows]
    return not cells or any(
        float(rows[who][column]) <= CONTENDING * min(float(row[column]) for row in rows.values() if row[column])
        for rows, column in itertools.product(cells, ("us", "sustained_us"))
        if rows[who][column]
    )


def contenders(name, args):
    w = WORKLOADS[name]
    found = {build.__name__: build for build in peers.for_workload(w) + other_peers.for_workload(w)}
    found = {
        who: build for who, build in found.items() if (contends(name, who) if args.peers is None else who in args.peers)
    }
    found["ours"] = ours(None, args.bf16_as)
    found |= {f"ours:{backend}": ours(backend, args.bf16_as) for backend in args.backends}
    return {who: build for who, build in found.items() if args.only in (None, who) and (name, who) not in args.crashed}


def elapsed_us(run):
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def measure_ceilings():
    def rate(amount, run):
        run()
        return amount * 1e6 / statistics.median(elapsed_us(run) for _ in range(9))

    source, target = torch.randn(2, 1 << 28, device="cuda")
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    a8, b8, one = a.to(peers.FP8), b.to(peers.FP8), torch.ones((), device="cuda")
    return {
        "bytes": rate(2 * source.nbytes, lambda: target.copy_(source)),
        "bf16": rate(2 * 8192**3, lambda: a @ b.T),
        "fp8": rate(2 * 8192**3, lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16)),
    }


def capture(call, batches):
    """Returns a graph of one call per batch, and the first call's output."""
    for batch in batches[:2]:
        call(*batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call(*batch) for batch in batches]
    graph.replay()
    return graph, outputs[0]


def replay(graph, times):
    for _ in range(times):
        graph.replay()


def sustained_us(graphs, burst_us):
    """Times a replay after an equal time of warming up. It takes both orders, so that none is always last."""
    times = {who: [] for who in graphs}
    for who in [*graphs, *reversed(graphs)]:
        replays = int(SUSTAINED_US / burst_us[who]) + 1
        for _ in range(2):
            total = elapsed_us(functools.partial(replay, graphs[who], replays))
        times[who].append(total / replays)
    return {who: statistics.mean(values) for who, values in times.items()}


def eager_cost(call, batches):
    """Returns the microseconds per call without a graph, and one call's peak allocation in MiB."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(*batches[0])
    peak = torch.cuda.max_memory_allocated() - before
    loop = min(elapsed_us(lambda: [call(*batch) for batch in batches]) for _ in range(3))
    return round(loop / len(batches), 1), round(peak / 2**20)


def attempt(label, action, *arguments):
    try:
        return action(*arguments)
    except Exception:
        print(f"{label} failed:\n{traceback.format_exc(limit=-3)[-700:]}", file=sys.stderr)


def measure(name, args, ceilings):
    w = WORKLOADS[name]
    w13, w2 = make_weights(w)
    calls = {who: attempt(f"{name} {who}", build, w, w13, w2) for who, build in contenders(name, args).items()}
    for tokens in args.tokens:
        torch.manual_seed(tokens)  # the same routings in every run
        batches = [make_batch(w, tokens) for _ in range(16 if tokens <= 128 else 2)]
        graphs = {who: attempt(f"{name} {tokens} {who}", capture, call, batches) for who, call in calls.items() if call}
        graphs = {who: captured for who, captured in graphs.items() if captured}
        if args.only:
            continue
        times = {who: [] for who in graphs}
        for _ in range(ROUNDS):
            for who, (graph, _) in graphs.items():
                time.sleep(0.02)  # every contender starts from the same power state
                graph.replay()
                times[who].append(elapsed_us(graph.replay) / len(batches))
        us = {who: statistics.median(values) for who, values in times.items()}
        limit = MOST_SLOWING * min((us[who] for who in us if not who.startswith("ours")), default=0)
        close = {who: graph for who, (graph, _) in graphs.items() if who.startswith("ours") or us[who] < limit}
        long = tokens >= SUSTAINED_FROM_TOKENS and not args.bursts_only
        sustained = sustained_us(close, {who: us[who] * len(batches) for who in close}) if long else {}
        truth = true_output(w13, w2, *batches[0])
        floor = statistics.mean(floor_us(w, ids, ceilings) for *_, ids in batches)
        for who, (_, out) in graphs.items():
            error = "" if who in peers.UNCHECKED else f"{(out - truth).norm() / truth.norm():.4f}"
            hot = round(sustained[who] / len(batches), 1) if who in sustained else ""
            yield name, tokens, who, round(us[who], 1), round(floor, 1), error, *eager_cost(calls[who], batches), hot


def crashes(name, who, args):
    """Fills the JIT caches in a process of its own, so that a contender that dies or hangs takes no other down."""
    command = [sys.executable, __file__, name, "--only", who, "--peers", who, "--tokens", *map(str, args.tokens)]
    command += ["--backends", *args.backends, *(["--bf16-as", args.bf16_as] if args.bf16_as else [])]
    try:
        subprocess.run(command, capture_output=True, check=True, timeout=COMPILE_SECONDS)
    except subprocess.SubprocessError as error:
        log = (error.stderr or b"").decode()[-500:]
        print(f"{name} {who} is left out: {type(error).__name__}\n{log}", file=sys.stderr)
        return True


def compile_in_parallel(args):
    pairs = [(name, who) for name in args.workloads for who in contenders(name, args)]
    with ThreadPoolExecutor(args.jobs) as pool:
        crashed = list(pool.map(lambda pair: crashes(*pair, args), pairs))
    args.crashed = set(itertools.compress(pairs, crashed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=" ".join(WORKLOADS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--backends", nargs="*", default=[], help="also time these backends, forced")
    every_peer = sorted(
        {build.__name__ for module in (peers, other_peers) for builds in module.PEERS.values() for build in builds}
    )
    parser.add_argument(
        "--peers", nargs="*", help="by default those that contend; give no name for none; " + " ".join(every_peer)
    )
    parser.add_argument("--jobs", type=int, default=12, help="compiling processes; 0 for none")
    parser.add_argument("--bf16-as", metavar="QUANT", help="our side converts bf16 layers to this; the peers don't")
    parser.add_argument(
        "--bursts-only", action="store_true", help="leave sustained_us out, which takes most of the time"
    )
    parser.add_argument("--compile-only", action="store_true", help="fill the caches; time later with --jobs 0")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args(namespace=argparse.Namespace(crashed=set()))
    peers.batch_sizes += args.tokens
    if args.jobs and not args.only:
        compile_in_parallel(args)
    if args.compile_only:
        return
    if any(who.startswith("sglang") for name in args.workloads for who in contenders(name, args)):
        peers.start_sglang()
    torch.manual_seed(0)
    ceilings = {} if args.only else measure_ceilings()
    print("#", torch.cuda.get_device_name(), {unit: f"{rate / 1e12:.2f}e12/s" for unit, rate in ceilings.items()})
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(
        ["workload", "tokens", "contender", "us", "floor_us", "error", "eager_us", "peak_mb", "sustained_us"]
    )
    for name in args.workloads:
        for row in measure(name, args, ceilings):
            table.writerow(row)
            sys.stdout.flush()
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
