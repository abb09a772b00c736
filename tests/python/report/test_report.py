"""`python -m quire.report`, on result files made up for the purpose."""

import json
import re
from xml.etree import ElementTree

import pytest

from quire.report.__main__ import main
from quire.report.document import figure


def case(name, us, **more):
    figures = {"us": us, "schedule_us": 1, "gb_per_s": 2, "tflop_per_s": 3, "kernel": "k"}
    return {"name": name, "suite": "decode", **figures, **more}


def bench(*cases):
    return {"schema": "quire.bench/1", "device": "card", "results": list(cases)}


def load(rate, ms):
    latencies = {"p50": ms, "p90": 2 * ms, "p99": 3 * ms}
    return {
        "schema": "quire.load/1",
        "settings": {"rate": rate},
        "requests": {"total": 9, "succeeded": 7, "failed": 2, "skipped": 0},
        "tokens_per_s": 100 * rate,
        "ttft_ms": latencies,
        "tpot_ms": latencies,
    }


@pytest.fixture
def report(tmp_path):
    """Returns the exit status and the page."""

    def run(*runs, flags=()):
        paths = [tmp_path / f"run{index}.json" for index in range(len(runs))]
        for path, data in zip(paths, runs, strict=True):
            path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        page = tmp_path / "page.html"
        status = main([*map(str, paths), "--out", str(page), *flags])
        return status, page.read_text(encoding="utf-8") if page.exists() else None

    return run


def charts(page):
    return [ElementTree.fromstring(svg) for svg in re.findall(r"<svg.*?</svg>", page, re.S)]


def test_speed_is_a_geometric_mean_that_counts_losses_and_no_wrong_case(report):
    peer = {"recorded_peer": "rival", "recorded_peer_us": 8}
    cases = [case("win", 1, **peer), case("loss", 16, **peer), case("bad", 0.1, ok=False, **peer)]
    status, page = report(bench(*cases))
    assert status == 0
    assert "2.00x (0.50 to 8.00, n = 2; 1 not compared)" in page
    assert "wrong result" in page
    assert "80.00x" not in page
    win, loss = [float(bar.get("width")) for bar in charts(page)[1].findall("{*}rect")[1:]]
    assert win / loss == pytest.approx(16, rel=0.01)


def test_names_stay_text(report):
    name = '<script src="x">&'
    _, page = report(bench(case(name, 1, suite=name, kernel=name)) | {"device": name})
    assert "<script" not in page
    assert name in [text.text for text in charts(page)[0].findall("{*}text")]


@pytest.mark.parametrize(
    ("after", "flags", "complaint"),
    [
        (case("a", 10.9), [], None),
        (case("a", 11.2), [], "12.0% slower"),
        (case("a", 11.2), ["--tolerance", "15%"], None),
        (case("a", 5, ok=False), [], "wrong result"),
        ({"name": "a", "suite": "decode", "skipped": "no room"}, [], "skipped: no room"),
    ],
)
def test_regressions(report, capsys, after, flags, complaint):
    status, page = report(bench(case("a", 10)), bench(after), flags=flags)
    assert status == (1 if complaint else 0)
    assert (complaint or "0 of") in capsys.readouterr().out
    assert "Regressions" in page


def test_runs_with_no_case_in_common_are_drawn_but_do_not_pass_a_comparison(report, tmp_path):
    status, page = report(bench(case("a", 10)), bench(case("other", 99)))
    assert status == 0
    assert "Regressions" not in page
    assert main([str(tmp_path / "run0.json"), str(tmp_path / "run1.json")]) == 2


def test_a_figure_has_three_digits_after_rounding():
    assert [figure(x) for x in (0.9996, 99.96, 0.01234, 1234.4)] == [
        "1.00",
        "100",
        "0.0123",
        "1,234",
    ]


def test_roofline_marks_its_knee(report):
    points = [case("p", max(4, block), block=block) for block in (1, 2, 4, 8)]
    points.append({"name": "huge", "block": 16, "skipped": "too large"})
    knees = {"predicted_knee": 4.2, "measured_knee": 4, "free_tokens": 128}
    curve = {"shape": "mha-h8", "length": 512, "points": points, **knees}
    peaks = {"peak_gb_per_s": 2, "peak_tflop_per_s": 3}
    _, page = report({"schema": "quire.roofline/1", "curves": [curve], "fits": [], **peaks})
    *dots, ring = charts(page)[0].findall("{*}circle")
    assert (ring.get("cx"), ring.get("cy")) == (dots[2].get("cx"), dots[2].get("cy"))
    assert "skipped: too large" in page
    assert ">128<" in page


@pytest.mark.parametrize(("count", "expected"), [(1, "Peak MB"), (2, "1.50x near")])
def test_comparison_takes_the_best_rival_and_names_a_missing_one(report, count, expected):
    rows = [{"name": "quire", "us": 2}, {"name": "far", "us": 9}, {"name": "near", "us": 3}]
    rows.append({"name": "absent", "skipped": "not installed"})
    cases = [{"name": f"case{index}", "rows": rows} for index in range(count)]
    _, page = report({"schema": "quire.compare/1", "study": "suites", "results": cases})
    assert expected in page
    assert "skipped: not installed" in page


def test_a_failed_row_of_quire_does_not_borrow_the_speed_of_another(report):
    others = [{"name": "quire-plan", "us": 1}, {"name": "rival", "us": 6}]
    cases = [
        {"name": "good", "rows": [{"name": "quire", "us": 3}, *others]},
        {"name": "bad", "rows": [{"name": "quire", "failed": "wrong"}, *others]},
    ]
    _, page = report({"schema": "quire.compare/1", "study": "mla-decode", "results": cases})
    rows = [re.findall(r">([^<]+)</td>", row)[:3] for row in re.findall(r"<tr>.*", page)]
    assert rows[1:3] == [["good", "2.00x", "6.00x"], ["bad", "-", "6.00x"]]


def test_a_long_comparison_is_drawn_by_suite(report):
    cases = [
        {"name": f"case{i}", "suite": "decode", "rows": [case("quire", 2), case("rival", us)]}
        for i, us in enumerate([2, 8] * 10)
    ]
    _, page = report({"schema": "quire.compare/1", "study": "suites", "results": cases})
    assert "2.00x (1.00 to 4.00, n = 20)" in page


def test_load_runs_name_their_common_settings_once(report):
    runs = [load(rate, 10) | {"settings": {"model": "tiny", "rate": rate}} for rate in (1, 2)]
    _, page = report(*runs)
    assert "Every run: model tiny." in page
    assert re.search(r">run1.json</td><td[^>]*>2</td></tr>", page)


def test_load_runs_that_differ_in_pace_make_one_curve(report):
    _, page = report(load(4, 30), load(1, 10), load(2, 15))
    first_token, _ = charts(page)
    assert len(first_token.findall("{*}circle")) == 9


def sized(gib, host_gib, hit_rate):
    return load(1, 10) | {
        "settings": {"model": "llama", "trace": "chats.jsonl", "pages": gib},
        "cache_bytes": gib << 30,
        "host_cache_bytes": host_gib << 30,
        "hit_rate": hit_rate,
        "cached_tokens": 5,
        "host_cached_tokens": 0,
        "ttft_ms": None,
    }


def test_a_report_of_sizes_leads_with_the_hit_rates(report):
    sizes = [sized(64, 0, 0), sized(64, 192, 0.1), sized(64, 960, 0.3)]
    _, page = report(sizes[-1] | {"sizes": sizes})
    assert re.search(r"<p>(.*)</p>", page)[1].startswith(
        "run0.json: 0.0% of prompt tokens were cached with a cache of 64 GiB, "
        "and 30.0% with a cache of 64 GiB and a host tier of 960 GiB."
    )
    (chart,) = charts(page)
    x, y = ([float(dot.get(axis)) for dot in chart.findall("{*}circle")] for axis in ("cx", "cy"))
    assert x[2] - x[1] == pytest.approx(x[1] - x[0], abs=0.2)
    assert y[0] - y[2] == pytest.approx(3 * (y[0] - y[1]), abs=0.3)
    assert {"1 TiB", "30%"} <= {text.text for text in chart.findall("{*}text")}


def test_separate_runs_at_several_sizes_make_one_curve(report):
    _, page = report(sized(8, 0, 0.1), sized(16, 0, 0.2))
    assert [len(chart.findall("{*}circle")) for chart in charts(page)] == [2]


def test_a_range_of_lengths_is_not_shown_as_one_number(report):
    _, page = report(load(1, 10) | {"settings": {"input_tokens": "64,256"}})
    assert "input_tokens 64 to 256" in page


def test_times_with_a_step_overhead_are_not_called_attention_only(report):
    assert "attention only" in report(load(1, 10))[1]
    _, page = report(load(1, 10) | {"settings": {"step_overhead": 12}})
    assert "attention only" not in page
    assert "plus 12 ms a step" in page


def test_a_sweep_is_drawn_without_its_unpaced_trial(report):
    trials = [load(1, ms) | {"rate": rate} for rate, ms in [(None, 900), (8, 70), (4, 20)]]
    sweep = {"max_ttft_ms": 100, "max_tpot_ms": 60, "best_rate": 4, "trials": trials}
    _, page = report(load(4, 20) | {"sweep": sweep})
    assert "was 4.00 requests/s" in page
    assert len(charts(page)[0].findall("{*}circle")) == 6


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_what_a_windows_shell_saves(report, encoding):
    data = bench(case("a", 1))
    text = json.dumps(data, indent=1).replace("\n", "\r\n")
    assert report(text.encode(encoding)) == report(data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "run0.json is not JSON"),
        (b'{"schema": \n', "line 2"),
        (bench(case("a", float("nan"))), "NaN is not a number"),
        ([], "has schema None"),
        ({"schema": "quire.bench/9"}, "quire.bench/9"),
        ({"schema": "quire.bench/1"}, "run0.json lacks the key 'results'"),
        (bench(case("a", "fast")), "run0.json holds a value"),
    ],
)
def test_a_bad_file_is_named_and_the_old_page_stays(report, capsys, content, message):
    _, page = report(bench(case("a", 1)))
    assert report(content) == (2, page)
    assert message in capsys.readouterr().err
