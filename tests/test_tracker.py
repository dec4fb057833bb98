"""W&B's failures cost a run nothing, and a run folder can be uploaded. Online, it talks to a server on loopback."""

import gzip
import json
import logging
import os
import shlex
import shutil
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from release import fixture
from support import document, perform, wandb_records, write_rows

from overopt.base.errors import UserError
from overopt.reporting import tracking
from overopt.reporting.settings import Tracking
from overopt.reporting.tracking import Tracker

pytestmark = pytest.mark.slow
KEY = "k" * 40
NOT_COMPARED = ("_", "answers.", "curve.", "proxy_training/")  # W&B's own, its names for files, and what no folder has


class Service(BaseHTTPRequestHandler):
    """As much of W&B as a run needs. The server's `fault` gives the status for a request, or None if all is well."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = (gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body).decode("latin1")
        self.server.requests.append(request := f"{self.path} {body}")
        status, answer = self.server.fault(request), {"data": {}}
        if status:
            answer = {"errors": [{"message": "run was previously created and deleted"}]}
        elif "upsertBucket" in body:
            project = {"id": "p", "name": "overopt", "entity": {"id": "e", "name": "team"}}
            run = {"id": "r", "name": json.loads(body)["variables"].get("name"), "displayName": "r", "project": project}
            answer = {"data": {"upsertBucket": {"bucket": run}}}
        elif "createRunFiles" in body:
            url = f"http://127.0.0.1:{self.server.server_port}/stored"
            files = [{"name": name, "uploadUrl": url} for name in json.loads(body)["variables"]["files"]]
            answer = {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}}
        elif "viewer" in body:
            answer = {"data": {"viewer": {"id": "v", "entity": "team", "username": "me"}}}
        self.send_response(status or 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path, caplog):
    """Nobody is logged in, and W&B knows no address but this one."""
    caplog.set_level(logging.INFO, "overopt")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.requests, server.fault, server.ended = [], lambda _: None, threading.Event()
        server.handle_error = lambda *_: None  # a client that was ended
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path / name))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.ended.set()
        server.shutdown()


def tracker(folder, mode, project="overopt", **more):
    folder.mkdir(exist_ok=True)
    return Tracker(Tracking(mode=mode, project=project, entity="team", name=None), {}, folder, None, None, **more)


def service():
    (client,) = [each for each in psutil.Process().children() if tracking.WandbProcess.__module__ in each.cmdline()]
    (core,) = [each for each in client.children() if each.name() == "wandb-core"]
    return core


def wait_until_gone(process):
    while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)


def read_back(folder):
    """What W&B would show of an offline run. A point's fields may have come in several rows."""
    records = wandb_records(folder)
    kinds = ("run", "history", "summary", "metric", "exit")
    of = {kind: [each[kind] for each in records if each["type"] == kind] for kind in kinds}
    history = [{name: value for name, value in each["item"].items() if name[0] != "_"} for each in of["history"]]
    points = {}
    for row in history:
        if "step" in row:
            points.setdefault(row["step"], {}).update(row)
    media = next(folder.glob("wandb/offline-run-*/files/media"))
    return {
        "run": {key: of["run"][0].get(key) for key in ("config", "display_name", "run_group", "project")},
        "curve": points,
        "training": [row for row in history if "train/step" in row],
        "axes": {each.get("name") or each["glob_name"]: each.get("step_metric") for each in of["metric"]},
        "summary": {key: value for each in of["summary"] for key, value in each["update"].items()},
        "table": document(next(media.glob("table/*"))),
        "plot": next(media.glob("images/*")).read_bytes(),
        "exit": of["exit"][0]["exit_code"],
    }


def test_a_run_outlives_a_killed_service_and_its_upload_is_what_wandb_would_have_got(
    overopt, tmp_path, monkeypatch, caplog
):
    def log(self, section, row, log=Tracker.log):
        if (section, row["step"]) == ("train", 2):
            (core := service()).kill()
            wait_until_gone(core)
        log(self, section, row)

    with monkeypatch.context() as patch:
        patch.setattr(Tracker, "log", log)
        hit = overopt("wandb.mode=offline")
    assert caplog.text.count("W&B failed") == 1
    advice = shlex.split(caplog.messages[-1].partition(": overopt ")[2])
    whole = overopt("wandb.mode=offline")  # as the next job of a sweep
    for name in ("curve.jsonl", "training.jsonl", "samples.jsonl"):
        assert (hit / name).read_bytes() == (whole / name).read_bytes()
    live, uploaded = read_back(whole), read_back(perform(tmp_path / "upload", *advice, "wandb.mode=offline"))
    assert (len(live["training"]), len(live["curve"])) == (4, 3)
    timing = {key: uploaded["summary"].pop(key) for key in list(uploaded["summary"]) if key.startswith("timing.")}
    assert timing["timing.optimize.seconds"] > 0  # the second run reused all stages
    for each in (live, uploaded):
        each["summary"] = json.loads(json.dumps(each["summary"]).replace(str(hit), str(whole)))
        for part in ("summary", "axes"):
            each[part] = {key: value for key, value in each[part].items() if not key.startswith(NOT_COMPARED)}
    assert {"verdict", "peak_gold", "warning_codes"} < uploaded["summary"].keys()
    for part in live:
        assert uploaded[part] == live[part]


def test_a_frozen_service_holds_up_no_call_and_is_ended(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.2")
    with tracker(tmp_path, "offline") as frozen:
        frozen.start()
        (core := service()).send_signal(signal.SIGSTOP)
        for step in range(5000):  # more than pipes and sockets hold
            frozen.log("train", {"step": step, "x" * 500: 0.5})
    wait_until_gone(core)
    assert "no answer within 0.2 seconds" in caplog.messages[0]
    assert "wandb sync" in caplog.messages[1]


def test_a_deleted_run_is_followed_by_a_new_one(tmp_path, monkeypatch, server, caplog):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    server.fault = lambda request: 410 if "upsertBucket" in request and '"name":"deleted"' in request else None
    with tracker(tmp_path, "auto") as resumed:
        new = resumed.start("deleted")
        resumed.log("train", {"step": 1, "loss": 0.25})
    assert "could not continue its run deleted" in caplog.messages[0]
    assert caplog.messages[1:] == [f"W&B: {os.environ['WANDB_BASE_URL']}/team/overopt/runs/{new}"]
    assert any(f"/{new}/file_stream" in request and "train/loss" in request for request in server.requests)


def test_a_start_that_hangs_gives_an_offline_run(tmp_path, monkeypatch, server, caplog):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.2")
    server.fault = lambda request: "upsertBucket" in request and server.ended.wait() and 500
    with tracker(tmp_path, "online") as hanging:
        hanging.start()
        hanging.log("train", {"step": 1})
    assert "could not start online" in caplog.messages[0]
    assert "wandb sync" in caplog.messages[1]
    assert [each["history"]["item"]["train/step"] for each in wandb_records(tmp_path) if "history" in each] == [1]


def test_auto_says_why_it_is_offline_where_the_login_cannot_be_read(tmp_path, caplog):
    (tmp_path / "NETRC").write_text(f"machine here login me {KEY} more")
    with tracker(tmp_path, "auto") as auto:
        auto.start()
    assert "offline, since your login in .netrc can't be read. To upload: wandb sync" in caplog.text
    assert KEY not in caplog.text


def test_a_client_that_cannot_start_is_done_without(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("sys.executable", str(tmp_path / "gone"))
    (tmp_path / "summary.json").touch()
    with tracker(tmp_path, "auto") as absent:
        assert absent.start("earlier") is None
        absent.log("train", {"step": 1})
        absent.conclude({"verdict": "rising"})
    assert [message.split(":")[0] for message in caplog.messages] == [
        "W&B failed, and gets no more of this run",
        "To upload this run to W&B",
    ]


def test_a_mistyped_project_is_refused(tmp_path):
    with pytest.raises(UserError, match="Invalid project name"), tracker(tmp_path, "offline", "a/b") as mistyped:
        mistyped.start()


@pytest.mark.parametrize(("refused", "message"), [("/file_stream", "Fatal error"), ("/stored", "a file")])
def test_data_that_the_server_refuses_is_an_error_for_an_upload(tmp_path, monkeypatch, server, refused, message):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_MODE", "offline")  # the setting wins
    server.fault = lambda request: 404 if refused in request else None
    with pytest.raises(UserError, match=message), tracker(tmp_path, "online", is_needed=True) as needed:
        needed.start()
        needed.log("train", {"step": 1})


@pytest.fixture
def sent(monkeypatch):
    """What W&B's process would get, by kind. The tests above show what it makes of that."""
    calls = {}

    class Recorder:
        def __init__(self, request):
            calls.clear()
            calls["init"] = request["init"]

        def send(self, call):
            calls.setdefault(call[0], []).append(json.loads(json.dumps(call[1:], default=str)))

        def receive(self, _):
            run = {"id": "x", "rows": 0, "is_offline": True, "files": "x/files"}
            return run | {"mode": "offline", "reason": "you are not logged in" * (calls["init"]["mode"] == "auto")}

        def finish(self, exit_code, _):
            calls["exit"] = exit_code
            calls["summary"] = {key: value for (each,) in calls["summary"] for key, value in each.items()}

        check = close = lambda _: None

    monkeypatch.setattr(tracking, "WandbProcess", Recorder)
    return calls


def upload(folder, *overrides):
    own = folder.with_name(f"upload{len(list(folder.parent.iterdir()))}")
    return perform(own, "task=upload", f"data.path={folder}", "wandb.mode=offline", *overrides)


def test_an_uploaded_audit_is_the_live_one(tmp_path, sent):
    log = [
        {"step": step, "prompt": f"q{prompt}", "completion": "a " * step, "reward": step + prompt, "acc": prompt % 3}
        for step in (1, 2, 3)
        for prompt in range(8)
    ]
    logged = [f"data.path={write_rows(tmp_path / 'log.jsonl', log)}", "audit.proxy=reward", "audit.gold=acc"]
    folder = perform(tmp_path / "run", "task=audit", *logged, "wandb.mode=offline", f"store={tmp_path}/store")
    live = dict(sent)
    upload(folder)
    assert live["init"] | {"dir": None} == sent["init"] | {"dir": None}
    assert [sent[kind] for kind in ("summary", "table", "image")] == [live[k] for k in ("summary", "table", "image")]
    points = [row for (row,) in sent["log"]]
    assert points == [
        {k: v for (row,) in live["log"] if row["step"] == p["step"] for k, v in row.items()} for p in points
    ]
    assert len(points) > 1


def test_released_run_folders_are_uploaded(tmp_path, sent):
    runs = fixture.unpack(tmp_path) / "runs"
    fields = {"sft": "sft/loss", "reward": "proxy_training/loss", "bon": "by_n/gold", "waiting": "before_gold/proxy"}
    for name, field in (fields | {"ppo": "train/loss"}).items():
        upload(runs / name, "wandb.project=other")
        assert any(field in row for (row,) in sent["log"])
        assert {"sft": "loss", "reward": "accuracy"}.get(name, "verdict") in sent["summary"]
        assert (sent["init"]["project"], sent["exit"]) == ("other", 0)
    assert "trainer=single" in sent["init"]["name"] and sent["init"]["config"]["method"]["name"] == "ppo"
    assert sent["table"] and sent["image"] == [["curve", str(runs / "ppo/curve.png")]]

    job = shutil.copytree(runs / "ppo", tmp_path / "sweep/0")
    own = {"task": ["method=ppo", "seed=1", "method.lr=0.1", "+gold.arguments.api_key=hunter2hunter2"]}
    hydra = {"mode": "MULTIRUN", "runtime": {"output_dir": "/far/kl/0"}, "overrides": own}
    whole = {"sweeper": {"params": {"seed": "0,1"}}, "overrides": {"task": ["method=ppo", "method.lr=0.1,0.2"]}}
    write_rows(job / ".hydra/overrides.yaml", [own["task"]])
    write_rows(job / ".hydra/hydra.yaml", [{"hydra": hydra}])
    write_rows(job.parent / "multirun.yaml", [{"hydra": whole}])
    write_rows(job / "summary.json", [document(job / "summary.json") | {"unfinished": {"cause": "NaN"}}])
    upload(job)
    assert (sent["init"]["group"], sent["exit"], sent["summary"]["unfinished_cause"]) == ("kl", 1, "NaN")
    assert sent["table"] and "peak_gold" not in sent["summary"]
    assert sent["init"]["name"].startswith("seed=1 method.lr=0.1") and "hunter2" not in str(sent)

    for folder, overrides, message in [
        (runs / "dpo-interrupted", [], "Finish its run"),
        (runs, [], "Upload each run below it"),
        (job, ["wandb.mode=disabled"], "disabled"),
        (job, ["wandb.mode=auto"], "not logged in"),
    ]:
        with pytest.raises(UserError, match=message):
            upload(folder, *overrides)
    sent.clear()
    (job / "training.jsonl").write_text("{")
    with pytest.raises(UserError, match="damaged"):
        upload(job)
    assert not sent
