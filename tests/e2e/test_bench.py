"""gemvctl bench, the echo, and the script that compares gemvd with it."""

import json
import signal
import subprocess
import sys
import threading
import time

import grpc
import pytest
from processes import DEVICE, GEMVCTL, PATIENCE_SECONDS, run_gemvctl, wait_until
from wire import BUILD_DIR, ROOT, pb, serving

BRIEFLY = ("--warmup=0", "--duration=100ms", "--json")
SHAPE = "--shape=70x48"


def bench(address, *flags, status=0):
    return run_gemvctl("bench", f"--server={address}", *BRIEFLY, *flags, status=status)


def weight_ids(server):
    return [weight.weight_id for weight in server.stub.list_weights()]


def gemv_service(handlers):
    return grpc.method_handlers_generic_handler("gemv.v1.GemvService", handlers)


def proxy(server, on_reply):
    """Forwards unary calls and uploads. `on_reply` may change or delay the replies of Gemv."""

    def forward(name):
        def call(request, context):
            reply = getattr(server.stub, name)(request)
            if name == "Gemv":
                on_reply(reply, context)
            return reply.SerializeToString()

        return call

    handlers = {
        name: grpc.unary_unary_rpc_method_handler(forward(name))
        for name in ("Gemv", "GetServerInfo", "DeleteWeight")
    }
    handlers["UploadWeight"] = grpc.stream_unary_rpc_method_handler(forward("UploadWeight"))
    return serving(gemv_service(handlers))


@pytest.mark.parametrize(
    "flags",
    [
        [SHAPE],
        [SHAPE, "--stream", "--concurrency=9", "--connections=2", "--weights=3", "--vectors=5"],
        ["--shape=70x48x3", "--vectors=2", "--x_type=bf16", "--c_type=f32"],
        ["--shape=3000x16", "--vectors=2", "--top_k=500"],
        ["--shape=1x16", "--top_k=4", "--rate=500", "--duration=1s"],
        [SHAPE, "--spin"],
        [SHAPE, "--spin", "--stream", "--rate=500", "--connections=1", "--duration=1s"],
    ],
    ids=" ".join,
)
def test_run_is_verified_and_leaves_nothing(shared_server, flags):
    before = shared_server.metric("gemvd_vectors_total")
    run = json.loads(bench(shared_server.address, "--duration=300ms", *flags).stdout)
    assert run["verified"] > 0
    assert run["spin"] == ("--spin" in flags)
    assert run["errors"] == {}
    assert 0 < run["p50_us"] <= run["p99_us"] <= run["p999_us"] <= run["max_us"]
    assert run["requests"] * run["vectors"] <= shared_server.metric("gemvd_vectors_total") - before
    assert weight_ids(shared_server) == []


def test_kept_weight_is_reused_and_can_be_named(server):
    for _ in range(2):
        bench(server.address, SHAPE, "--keep")
    (kept,) = weight_ids(server)
    assert server.metric("gemvd_requests_total", method="UploadWeight") == 1
    assert json.loads(bench(server.address, f"--weight_id={kept}").stdout)["m"] == 70
    assert weight_ids(server) == [kept]


def test_mean_batch_size_is_the_servers(start_server):
    server = start_server("--max_batch=4")
    run = json.loads(bench(server.address, SHAPE, "--vectors=8", "--duration=1s").stdout)
    assert run["mean_batch_size"] == pytest.approx(4, rel=0.2)


def test_interrupt_deletes_the_weights(server):
    command = [GEMVCTL, "bench", f"--server={server.address}", SHAPE, "--weights=3", "--rate=50"]
    with subprocess.Popen([*command, "--duration=100s"], stderr=subprocess.PIPE) as process:
        wait_until(lambda: server.metric("gemvd_vectors_total") > 0)
        assert len(weight_ids(server)) == 3
        process.send_signal(signal.SIGINT)
        assert b"interrupted" in process.communicate(timeout=PATIENCE_SECONDS)[1]
    assert process.returncode == 1
    assert weight_ids(server) == []


def negate_last_value(reply, _context):
    reply.c = reply.c[:-1] + bytes([reply.c[-1] ^ 0x80])


def swap_the_best_two(reply, _context):
    if reply.rows:
        reply.rows[:] = reversed(reply.rows)
        reply.c = reply.c[2:] + reply.c[:2]


@pytest.mark.parametrize(
    ("spoil", "top_k", "cause"),
    [(negate_last_value, 0, "the exact value is"), (swap_the_best_two, 2, "full sort")],
)
def test_wrong_reply_gives_no_figures(shared_server, spoil, top_k, cause):
    with proxy(shared_server, spoil) as address:
        result = bench(address, SHAPE, f"--top_k={top_k}", status=1)
    assert cause in result.stderr
    assert result.stdout == ""
    assert weight_ids(shared_server) == []


def test_open_loop_keeps_sending_to_a_stalled_server_and_counts_failures(shared_server):
    replies = []
    all_came = threading.Event()

    # The first call only connects. The next five are held until the last of them has come.
    def stall(reply, context):
        replies.append(reply)
        position = len(replies)
        if position == 6:
            all_came.set()
            context.abort(grpc.StatusCode.UNAVAILABLE, "the queue is full")
        if position > 1:
            all_came.wait(PATIENCE_SECONDS)

    with proxy(shared_server, stall) as address:
        result = bench(address, SHAPE, "--rate=10", "--duration=2s", "--connections=1", status=1)
    run = json.loads(result.stdout)
    assert run["errors"] == {"UNAVAILABLE": 1}
    assert "the queue is full" in result.stderr
    # The first was due 400 ms before the fifth.
    assert run["max_us"] > 395_000


@pytest.mark.parametrize("connections", [1, 2, 4])
def test_open_loop_keeps_to_its_concurrency_and_counts_the_wait(shared_server, connections):
    held, most_held = [], []

    # Three at a time can answer 60 a second, and 200 are due.
    def hold(reply, _context):
        held.append(reply)
        most_held.append(len(held))
        time.sleep(0.05)
        held.pop()

    flags = ["--rate=200", "--concurrency=3", f"--connections={connections}", "--duration=500ms"]
    with proxy(shared_server, hold) as address:
        run = json.loads(bench(address, SHAPE, *flags).stdout)
    assert max(most_held) == run["concurrency"] == 3
    assert run["unsent"] > 0
    assert run["max_us"] > 200_000


def test_failure_during_the_warm_up_fails_the_run(shared_server):
    replies = []

    # The first call only connects.
    def fail_the_second(reply, context):
        replies.append(reply)
        if len(replies) == 2:
            context.abort(grpc.StatusCode.DATA_LOSS, "damaged")

    with proxy(shared_server, fail_the_second) as address:
        result = bench(address, SHAPE, "--warmup=500ms", "--connections=1", status=1)
    assert json.loads(result.stdout)["errors"] == {"DATA_LOSS": 1}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shape=64"], "MxK"),
        (["--shape=64x17"], "16"),
        (["--vectors=0"], "--vectors"),
        (["--rate=nan"], "--rate"),
        (["--duration=inf"], "--duration"),
        (["--concurrency=65537"], "--concurrency"),
        (["--weight_id=w", "--keep"], "excludes"),
    ],
)
def test_wrong_usage(shared_server, flags, cause):
    assert cause in bench(shared_server.address, *flags, status=2).stderr


def test_unread_stream_is_ready_only_once_the_server_has_stopped_computing(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from neighbours import never_reading

    counts = [1, 2, 3, 4, 5]

    def take_nothing(_requests, context):
        wait_until(lambda: not context.is_active())
        yield from ()

    def count(_request, _context):
        return pb.GetServerInfoResponse(vectors_total=counts.pop(0) if counts else 6)

    handlers = {
        "StreamGemv": grpc.stream_stream_rpc_method_handler(take_nothing),
        "GetServerInfo": grpc.unary_unary_rpc_method_handler(
            count, response_serializer=pb.GetServerInfoResponse.SerializeToString
        ),
    }
    with serving(gemv_service(handlers)) as address, never_reading(address, "w", k=1 << 20):
        assert counts == []


def test_service_script_runs_every_kind_of_case(tmp_path):
    report = tmp_path / "service.json"
    command = [sys.executable, ROOT / "bench" / "service.py", "--small", "--repeats=1"]
    command += [
        "--cases=latency,neighbours,top_k_head",
        "--in_flight=16",
        "--read_gbps=10",
        f"--json={report}",
    ]
    command += [f"--build={BUILD_DIR}", f"--device={DEVICE}", f"--store_in={tmp_path}"]
    # A run too short for this machine is refused, with the advice to lengthen it.
    for seconds in (0.25, 1, 4):
        result = subprocess.run([*command, f"--seconds={seconds}"], capture_output=True, text=True)
        complaints = result.stderr.splitlines()
        if not complaints or not all("no reply in" in line for line in complaints):
            break
    assert result.returncode == 0, result.stderr
    written = json.loads(report.read_text())
    assert len(written["results"]) == 10
    assert all((run["verified"] > 0) == (run["server"] == "gemvd") for run in written["runs"])
    assert list(tmp_path.iterdir()) == [report]
