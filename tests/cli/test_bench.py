"""`pdserve bench` and `compare`, against a scripted server that is not pdserve."""

import contextlib
import json
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from pdserve_api import UserError
from pdserve_cli.__main__ import app
from pdserve_cli.bench.gsm8k import final_number
from tests.cli.test_commands import pdserve_without

KEY = "k3y-of-the-test"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        drafts = 2 * len(self.server.bodies)
        counters = {"drafts": drafts, "accepted_tokens": 3 * drafts}
        pages = {
            "/v1/models": json.dumps({"data": [{"id": "<a&b>[/bold]"}]}),
            "/metrics": "".join(
                f"# TYPE vllm:spec_decode_num_{name}_total counter\n"
                f'vllm:spec_decode_num_{name}_total{{engine="0"}} {value}\n'
                for name, value in counters.items()
            ),
        }
        self.answer(*((200, pages[self.path]) if self.path in pages else (404, "")))

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        is_warm_up = body["messages"][0]["content"] == "Say hello."
        if self.server.barrier and not is_warm_up:
            self.server.barrier.wait(30)
        self.answer(*(stream("Hello") if is_warm_up else self.server.script(body)))

    def answer(self, status, text):
        self.send_response(status if self.headers["Authorization"] == f"Bearer {KEY}" else 401)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def stream(text, finish="stop", usage=True, **details):
    deltas = [{"role": "assistant", "content": None}, {"reasoning": "Is it 999?"}, {"content": text}]
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    events += [{"choices": [{"delta": {}, "finish_reason": finish}]}]
    events += [
        {"choices": [], "usage": {"completion_tokens": 7, "completion_tokens_details": details}}
    ] * usage
    return 200, "".join(f": keep-alive\r\n\r\ndata:{json.dumps(event)}\r\n\r\n" for event in events)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PDSERVE_API_KEY", KEY)
    questions = [
        {"question": f"What is {n} times 1000?", "answer": f"So.\n#### {n},000"} for n in range(1, 61)
    ]
    (tmp_path / "gsm8k.jsonl").write_text("\n".join(map(json.dumps, questions)))
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies, server.barrier = f"http://127.0.0.1:{server.server_port}/v1/", [], None
        server.script = lambda body: stream("Hi")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def score(server, *options, output="a"):
    return run("bench", server.url, "--gsm8k=gsm8k.jsonl", f"--output={output}", *options)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def solve(body):
    return stream(
        f"It is \\boxed{{{body['seed'] + 1}000}}.", speculative_steps=2, accepted_prediction_tokens=3
    )


def test_a_load_test_needs_no_torch_and_gives_a_table_json_and_a_plot(server, pdserve, tmp_path):
    result = pdserve("bench", server.url, "--concurrency=4,1", command=pdserve_without("torch", "numpy"))
    assert result.returncode == 0, result.stderr
    runs = results(tmp_path / "bench-results")["runs"]
    assert [(each["concurrency"], each["requests"], each["tokens"]) for each in runs.values()] == [
        (1, 8, 56),
        (4, 16, 112),
    ]
    assert runs["4"]["acceptance_length"] == 4  # from vLLM's counters
    assert sorted(body["seed"] for body in server.bodies[1:]) == list(range(24))
    assert "concurrency 4: 16/16" in result.stderr
    assert ["4", "16", "0"] in [line.split()[:3] for line in result.stdout.splitlines()]
    assert "24 requests shared 16 prompts" in result.stdout
    plot = ElementTree.parse(tmp_path / "bench-results" / "plot.svg")
    assert plot.find("{*}text").text.startswith("<a&b>[/bold] at ")
    assert [len(line.get("points").split()) for line in plot.findall(".//{*}polyline")] == [2] * 5


def test_a_second_run_keeps_the_first_ones_results(server, tmp_path):
    def contents():
        return {path.name: path.read_bytes() for path in (tmp_path / "bench-results").iterdir()}

    run("bench", server.url, "--concurrency=1")
    first = contents()
    for _ in range(2):
        assert run("bench", server.url, "--concurrency=2").exit_code == 0
    now = contents()
    assert (now["results.1.json"], now["plot.1.svg"], len(now)) == (
        first["results.json"],
        first["plot.svg"],
        6,
    )
    assert list(results(tmp_path / "bench-results")["runs"]) == ["2"]


@pytest.mark.parametrize("name", ["results.json", "plot.svg", "answers.jsonl"])
def test_a_users_file_is_refused_before_any_request(server, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=name):
        score(server, output=".")
    assert ((tmp_path / name).read_text(), server.bodies) == ('{"mine": 1}', [])


def test_a_chat_is_sent_with_all_its_turns_and_tools(server, tmp_path):
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    chat = {"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}
    (tmp_path / "chats.jsonl").write_text(json.dumps(chat))
    assert run("bench", server.url, "--concurrency=1", "--prompts=chats.jsonl").exit_code == 0
    assert {name: server.bodies[-1][name] for name in chat} == chat


def test_the_streams_are_open_at_once_and_a_server_may_send_no_usage(server, tmp_path):
    server.barrier, server.script = threading.Barrier(6), lambda body: stream("Hi", usage=False)
    result = run("bench", server.url, "--concurrency=6", "--requests=12", '--extra-body={"top_k": 5}')
    assert (result.exit_code, server.bodies[-1]["top_k"]) == (0, 5)
    assert results(tmp_path / "bench-results")["runs"]["6"]["tokens"] == 24
    assert "each chunk was counted as one token" in result.stdout


def test_long_prompts_share_a_prefix_only_where_they_should(server, tmp_path):
    assert run("bench", server.url, "--concurrency=1", "--long-prompts").exit_code == 0
    texts = [body["messages"][0]["content"] for body in server.bodies]
    long = [text for text in texts if len(text.split()) > 1000]
    assert (len(set(long)), len({text[:20] for text in long}), len({text[:4000] for text in long})) == (
        12,
        9,
        9,
    )
    runs = results(tmp_path / "bench-results")["runs"]
    assert min(runs["mixed"]["long_ttft_ms"], runs["prefix"]["warm_ttft_ms"]) > 0


def test_gsm8k_counts_each_outcome_and_a_resume_asks_only_what_is_missing(server, tmp_path):
    odd = {
        1: stream("It is 5"),
        2: stream("Let me", finish="length"),
        3: (500, json.dumps({"error": {"message": f"\x1b[2Jno {KEY}"}})),
        4: (200, stream("It is 5000")[1].partition('data:{"choices": [{"delta": {}')[0]),
        5: (200, 'data: {"error": {"message": "a worker died"}}\n\n'),
        6: (307, ""),
    }
    server.script = lambda body: odd.get(body["seed"]) or solve(body)
    result = score(server, "--requests=10", "--temperature=0.7", "--top-p=0.9")
    figures = results(tmp_path / "a")["gsm8k"]
    assert [figures[name] for name in ("asked", "correct", "errors", "truncations")] == [10, 4, 4, 1]
    assert (result.exit_code, figures["accuracy"], figures["acceptance_length"]) == (1, 0.4, 2.5)
    for cause in ("answered 500", "before its reply was complete", "a worker died", "answered 307"):
        assert cause in result.stdout
    written = result.output + "".join(path.read_text() for path in (tmp_path / "a").iterdir())
    assert KEY not in written and "\x1b" not in written

    with pytest.raises(UserError, match="add --resume"):
        score(server)
    with pytest.raises(UserError, match=r"temperature is 0\.7 and 0"):
        score(server, "--resume")
    with (tmp_path / "a" / "answers.jsonl").open("a") as file:
        file.write('{"index": 10, "te')  # as a crash leaves it
    server.script, server.bodies = solve, []
    result = score(server, "--resume", "--requests=12", "--temperature=0.7", "--top-p=0.9", "--concurrency=2")
    assert sorted(body["seed"] for body in server.bodies[1:]) == [3, 4, 5, 6, 10, 11]
    figures = results(tmp_path / "a")["gsm8k"]
    assert [figures[name] for name in ("asked", "correct", "errors", "earlier_errors")] == [12, 10, 0, 4]
    assert result.exit_code == 0


def test_it_gives_up_on_a_server_that_only_fails_but_not_on_a_busy_one(server, tmp_path):
    for status, gives_up in ((503, True), (429, False)):
        server.script = lambda body, status=status: (status, "no")
        result = score(server, "--concurrency=1", output=status)
        assert (result.exit_code, "--resume goes on" in result.stdout) == (1, gives_up)
        assert (results(tmp_path / str(status))["gsm8k"]["asked"] < 60) == gives_up


def test_compare_passes_only_the_very_same_answers(server):
    server.script = solve
    score(server, "--requests=5")
    score(server, "--requests=5", "--concurrency=1", output="same")
    odd = {1: stream("It is \\boxed{2000}!"), 2: (500, ""), 3: stream("It is \\boxed{4000}.", "length")}
    server.script = lambda body: odd.get(body["seed"]) or solve(body)
    score(server, "--requests=6", output="other")
    same, other = run("compare", "a", "same/answers.jsonl"), run("compare", "a", "other")
    assert (same.exit_code, same.stdout.splitlines()[-1]) == (0, "5 of 5 answers are identical")
    assert (other.exit_code, other.stdout.splitlines()[-1]) == (1, "2 of 6 answers are identical")
    assert "question 2: after 18 characters of text, '.' and '!'" in other.stdout
    with pytest.raises(UserError, match="does not hold the answers"):
        run("compare", "a", "gsm8k.jsonl")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["URL", "--concurrency=1,x"], "numbers from 1 to 1024"),
        (["URL", "--concurrency=8", "--requests=2"], "raise --requests"),
        (["URL", "--extra-body=[1]"], "takes a JSON object"),
        (["URL", '--extra-body={"top_p": 1}'], "use --top-p"),
        (["URL", "--resume"], "only a run with --gsm8k"),
        (["URL", "--prompts=gsm8k.jsonl"], "line 1.*prompt"),
        (["URL", "--output=gsm8k.jsonl"], "cannot write"),
        (["URL/other"], "answered 404"),
        (["file:///absent"], "is not a URL"),
        (["URL?key=sesame"], "takes no user or query"),
    ],
)
def test_bad_input_is_named(server, arguments, cause):
    with pytest.raises(UserError, match=cause):
        run("bench", *(argument.replace("URL", server.url) for argument in arguments))


def test_a_wrong_key_is_named(server, monkeypatch):
    monkeypatch.setenv("PDSERVE_API_KEY", "wrong")
    with pytest.raises(UserError, match="set PDSERVE_API_KEY"):
        run("bench", server.url, "--model=any")


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7, so she has $1,250.50.", "1250.5"),
        ("First \\boxed{3}, or rather \\boxed{\\$70{,}000} in 2 years", "70000"),
        ("\\boxed{\\text{about } 18.00 \\text{ eggs in 2 days}}", "18"),
        ("#### 12\nI checked it 3 times.", "12"),
        ("#### Step 1\nThat makes 40", "40"),
        ("It falls to \N{MINUS SIGN}10 degrees", "-10"),
        ("That leaves 16-3", "3"),
        ("The sides are 3,4,5", "5"),
        ("<think>\\boxed{1}</think>It is 2", "2"),
        ("No idea.", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))
