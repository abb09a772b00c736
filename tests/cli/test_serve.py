"""`quire serve` as an operator meets it: flags, credentials, probes, metrics, logs and signals."""

import concurrent.futures
import http.client
import json
import re
import shutil
import signal
import subprocess

import grpc
import numpy
import pytest
from serving import BUILD, PROGRAM, ROOT, eventually, serve

from quire.client import Client

SERVICE = "quire.v1.AttentionService"
GRPCURL = shutil.which("grpcurl") or shutil.which("grpcurl", path=ROOT / ".deps/grpcurl/bin")
needs_grpcurl = pytest.mark.skipif(not GRPCURL, reason="needs grpcurl")


def grpcurl(server, verb, *flags):
    command = [GRPCURL, "-plaintext", *flags, server.target, verb]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def health(server):
    return json.loads(grpcurl(server, "grpc.health.v1.Health/Check").stdout)["status"]


def prefill(client):
    """Returns how many tokens of one fixed prompt were cached. The model is tiny in float32."""
    with client.session() as session:
        sequence, cached = session.admit(range(40))
        with session.begin_step({sequence: range(cached, 40)}) as step:
            q, kv = (numpy.ones((40 - cached, heads, 64), numpy.float32) for heads in (4, 2))
            for layer in range(client.num_layers):
                step.attend(layer, q, kv, kv)
        return cached


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """NAME.crt and NAME.key of an authority, three that it has signed, and a stranger."""
    folder = tmp_path_factory.mktemp("pki")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, extra in {
        "ca": "",
        "stranger": "",
        "server": f"{signed} -addext subjectAltName=IP:127.0.0.1",
        "search": signed,
        "ads": signed,
    }.items():
        command = f"{new} -subj /CN={name} -keyout {name}.key -out {name}.crt {extra}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--listen=0.0.0.0:0", "--allow-unauthenticated"),
        ("--metrics=0.0.0.0:0", "--allow-public-metrics"),
        ("--allow-public-metrics", "no effect without --metrics"),
        ("--metrics=", "--metrics is empty"),
        ("--max-benchmark-bytes=0", "--benchmark-timeout 0"),
        ("--listen=50051", "HOST:PORT"),
        ("--model=nothing", "llama-3-8b"),
        ("--dtype=fp8", "--kv-dtype"),
        ("--cache-size=1KiB", "one page"),
        ("--cache-size=0", "--cache-size"),
        ("--tp=3", "does not divide"),
        ("--allow-cuda-ipc", "GPU"),
        ("--max-message-bytes=3GiB", "max_message_bytes"),
        ("--max-import-bytes=0", "--max-import-bytes is 0"),
        ("--max-message-memory=1KiB", "max_message_bytes is 128"),
        ("--host-cache-size=1KiB", "host_bytes"),
        ("--host-cache-size=1000TiB", "pin"),
        ("--token-file=/dev/null", "no token"),
        ("--token-file=", "--token-file"),
        ("--tls-cert=/dev/null", "PEM"),
    ],
)
def test_a_bad_flag_is_named_before_anything_listens(flags, names):
    listen = [] if "--listen" in flags else ["--listen=127.0.0.1:0"]
    flag = [flags[:-1], ""] if flags.endswith("=") else [flags]
    command = [PROGRAM, "serve", "--backend=cpu", *listen, *flag]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert names in done.stderr


def test_tokens_keep_tenants_apart_over_tls(pki, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_bytes(
        f"\ufeffsearch {'a' * 16}\r\n\r\nsearch {'b' * 16}\r\nads {'c' * 16}\r\n".encode()
    )
    tls = "--tls-cert", pki / "server.crt", "--tls-key", pki / "server.key"
    ca = (pki / "ca.crt").read_bytes()
    with serve("--dtype=fp32", "--token-file", tokens, *tls) as server:
        cached = [prefill(Client(server.target, token=letter * 16, ca=ca)) for letter in "acb"]
        assert cached == [0, 0, 32]
        for token in ["", "d" * 16]:
            with pytest.raises(PermissionError):
                Client(server.target, token=token, ca=ca)
        for trusted in [None, (pki / "stranger.crt").read_bytes()]:
            with pytest.raises(ConnectionError):
                Client(server.target, token="a" * 16, ca=trusted)
        assert re.findall(r'tenant name="(.*)" tokens=(.)', server.log()) == [
            ("ads", "1"),
            ("search", "2"),
        ]
        assert "a" * 16 not in server.log()
        assert "d" * 16 not in server.log()


def test_client_certificates_keep_tenants_apart(pki):
    def connect(name):
        files = {"ca": "ca.crt", "certificate": f"{name}.crt", "key": f"{name}.key"}
        return Client(server.target, **{key: (pki / files[key]).read_bytes() for key in files})

    tls = "--tls-cert", pki / "server.crt", "--tls-key", pki / "server.key"
    with serve("--dtype=fp32", *tls, "--tls-client-ca", pki / "ca.crt") as server:
        assert [prefill(connect(name)) for name in ["search", "ads", "search"]] == [0, 0, 32]
        with pytest.raises(ConnectionError):
            connect("stranger")
        with pytest.raises(ConnectionError):
            Client(server.target, ca=(pki / "ca.crt").read_bytes())


def test_the_program_reaches_a_server_with_every_credential(pki, tmp_path):
    token = tmp_path / "token"
    token.write_text("e" * 16)
    flags = "--tls-cert", pki / "server.crt", "--tls-key", pki / "server.key"
    with serve(*flags, "--tls-client-ca", pki / "ca.crt", "--token-file", token) as server:
        command = [PROGRAM, "bench", "--target", server.target, "--token-file", token]
        command += ["--tls-ca", pki / "ca.crt", "--tls-cert", pki / "ads.crt"]
        command += ["--tls-key", pki / "ads.key", "--quick", "--filter=^gqa-b1-k256$", "--json=-"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    run = json.loads(done.stdout)
    assert [case["name"] for case in run["results"]] == ["gqa-b1-k256"]
    assert f"({run['commit']})" in subprocess.check_output([PROGRAM, "--version"], text=True)


def test_a_benchmark_refuses_credentials_without_a_target():
    command = [PROGRAM, "bench", "--list", "--token-file=token"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert "--token-file has no effect without --target" in done.stderr


@needs_grpcurl
def test_health_and_reflection_need_no_token(tmp_path):
    (tmp_path / "token").write_text("f" * 16)
    with serve("--token-file", tmp_path / "token") as server:
        assert SERVICE in grpcurl(server, "list").stdout.split()
        assert health(server) == "SERVING"
        for method in ["GetInfo", "GetStats", "Session", "Attend", "Benchmark"]:
            assert "Unauthenticated" in grpcurl(server, f"{SERVICE}/{method}", "-d", "{}").stderr
        info = grpcurl(server, f"{SERVICE}/GetInfo", "-H", f"authorization: Bearer {'f' * 16}")
        assert json.loads(info.stdout)["model"]["name"] == "tiny"


@needs_grpcurl
def test_the_manuals_grpcurl_example_runs():
    request = re.search(r"-d '(\{.*?\})' ", (ROOT / "docs/service.md").read_text(), re.S)[1]
    with serve() as server:
        response = json.loads(grpcurl(server, f"{SERVICE}/Attend", "-d", request).stdout)
    assert response["output"]["values"] == [2] * 8


def test_the_manuals_python_example_runs(capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/service.md").read_text(), re.S)[1]
    with serve() as server:
        for _ in range(2):
            exec(example.replace("127.0.0.1:50051", server.target), {})
    assert capsys.readouterr().out == "0 torch.Size([40, 4, 64])\n32 torch.Size([8, 4, 64])\n"


def test_metrics_count_pages_hits_and_errors_and_are_documented():
    with serve("--dtype=fp32", "--metrics=127.0.0.1:0") as server, Client(server.target) as client:
        assert [prefill(client), prefill(client)] == [0, 32]
        with client.session() as session, pytest.raises(LookupError):
            session.free(5)
        scrape = http.client.HTTPConnection(server.announced("metrics on "), timeout=30)
        scrape.request("GET", "/metrics")
        text = scrape.getresponse().read().decode()
    samples = {name: float(value) for name, value in re.findall(r"^(quire\S+) (\S+)", text, re.M)}
    expected = {
        'quire_pages{state="cached"}': 2,
        'quire_pages{state="free"}': 62,
        "quire_admitted_tokens_total": 80,
        "quire_cached_tokens_total": 32,
        "quire_step_tokens_total": 48,
        "quire_step_seconds_count": 2,
        "quire_queue_seconds_count": 6,
        'quire_errors_total{code="NOT_FOUND",operation="Free"}': 1,
    }
    assert {name: samples[name] for name in expected} == expected
    manual = (ROOT / "docs/operations.md").read_text()
    assert [name for name in re.findall(r"# TYPE (quire\S+)", text) if name not in manual] == []


def test_a_json_log_holds_only_json_and_users_text_stays_text(pki, tmp_path):
    model = tmp_path / 'a"\n{"b'
    model.write_text('{"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}')
    tls = "--tls-cert", pki / "server.crt", "--tls-key", pki / "server.key"
    with serve("--log-format=json", "--log-level=debug", "--model", model, *tls) as server:
        with pytest.raises(ConnectionError):
            Client(server.target)  # Without TLS, of which gRPC itself complains.
        server.process.terminate()
        assert server.process.wait(30) == 0
        events = {entry["event"]: entry for entry in map(json.loads, server.log().splitlines())}
    assert events["serving"]["model"] == str(model)
    assert {"time", "level"} <= events["stopped"].keys()


@needs_grpcurl
def test_sigterm_drains_and_a_second_signal_hurries():
    flags = "--dtype=fp32", "--grace=600"
    with serve(*flags) as server, Client(server.target) as client, client.session() as session:
        sequence, _ = session.admit()
        server.process.send_signal(signal.SIGTERM)
        assert eventually(lambda: health(server) == "NOT_SERVING")
        with pytest.raises(ConnectionError, match="stopping"):
            client.session()
        session.begin_step({sequence: [1]}).abort()
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0


@needs_grpcurl
def test_a_health_watch_hears_of_the_drain():
    with serve() as server:
        unknown = grpcurl(server, "grpc.health.v1.Health/Check", "-d", '{"service": "other"}')
        assert "NotFound" in unknown.stderr
        command = [GRPCURL, "-plaintext", "-format=text", "-d", f'service: "{SERVICE}"']
        command += [server.target, "grpc.health.v1.Health/Watch"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
            assert watch.stdout.readline().split() == ["status:", "SERVING"]
            server.process.terminate()
            assert "NOT_SERVING" in watch.stdout.read()


def test_hundreds_may_watch_health():
    serving, not_serving = b"\x08\x01", b"\x08\x02"
    with (
        serve("--grace=600") as server,
        grpc.insecure_channel(server.target, [("grpc.enable_http_proxy", 0)]) as channel,
        Client(server.target) as client,
        client.session(),
    ):
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        watches = [watch(b"", timeout=60) for _ in range(400)]
        assert {next(each) for each in watches} == {serving}
        for each in watches[300:]:
            each.cancel()
        server.process.terminate()
        assert [list(each) for each in watches[:300]] == [[not_serving]] * 300


def test_a_long_call_on_the_cpu_ends_with_its_client_or_with_the_grace_period():
    q, kv = numpy.zeros((16384, 64, 8), numpy.float16), numpy.zeros((131072, 1, 8), numpy.float16)
    flags = "--dtype=fp32", "--threads=1", "--grace=0"
    with serve(*flags) as server, Client(server.target) as client:
        with pytest.raises(TimeoutError):
            Client(server.target, timeout=2).attend(q, kv, kv)
        assert client.attend(q[:1], kv[:1], kv[:1]).shape == (1, 64, 8)

        with concurrent.futures.ThreadPoolExecutor() as threads:
            calls = [threads.submit(client.attend, q, kv, kv) for _ in range(2)]
            assert eventually(lambda: client.stats().queued_calls == 1)
            server.process.terminate()
            assert server.process.wait(30) == 0
            assert all(isinstance(call.exception(), ConnectionError) for call in calls)


def test_sigusr1_drops_every_prefix():
    with serve("--dtype=fp32") as server, Client(server.target) as client:
        assert [prefill(client), prefill(client)] == [0, 32]
        server.process.send_signal(signal.SIGUSR1)
        assert eventually(lambda: "dropped" in server.log())
        assert prefill(client) == 0


def test_the_log_shows_the_models_shape_and_why_auto_chose_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with serve("--model=tiny-shared", "--log-format=json", backend="auto") as server:
        events = [json.loads(line) for line in server.log().splitlines()]
    assert any("64" in event.get("shape", "") for event in events)
    assert any(event["level"] == "warning" and event.get("reason") for event in events)


def test_the_grace_period_ends_an_idle_session():
    with serve("--grace=1") as server, Client(server.target) as client:
        session = client.session()
        server.process.terminate()
        assert server.process.wait(30) == 0
        with pytest.raises(ConnectionError):
            session.admit()


def test_sigterm_stops_a_benchmark():
    with serve("--grace=600") as server, Client(server.target) as client:
        cases = client.benchmark(suites=["gqa-latency"])
        next(cases)
        server.process.terminate()
        with pytest.raises(ConnectionError, match="stopping"):
            list(cases)
        assert server.process.wait(30) == 0


def test_a_device_fault_ends_the_process_with_a_failure():
    program = BUILD / "tests/server/quire_with_faults"
    with serve("--dtype=fp32", "--grace=600", backend="faulty", program=program) as server:
        client = Client(server.target)
        idle = client.session()
        with pytest.raises(RuntimeError, match="an illegal address"):
            prefill(client)
        assert server.process.wait(30) == 1
        assert "the device failed" in server.log()
        with pytest.raises(ConnectionError):
            idle.admit()


def test_a_unix_socket_is_taken_only_once_its_server_has_gone(tmp_path):
    address = f"unix:{tmp_path}/s"
    for _ in range(2):  # The first is killed, and leaves its socket behind.
        with serve("--dtype=fp32", listen=address) as server:
            command = [PROGRAM, "serve", "--backend=cpu", "--pages=1", f"--listen={address}"]
            second = subprocess.run(
                command, capture_output=True, text=True, timeout=60, check=False
            )
            assert (second.returncode, "another process listens" in second.stderr) == (1, True)
            assert prefill(Client(server.target)) == 0
