"""The store with inputs that change, files that are damaged, and nodes whose locks are their own."""

import fcntl
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import support
from release import fixture
from support import MadeUp, document

from overopt.base import ranks, stamps
from overopt.base.errors import UserError
from overopt.base.files import append_jsonl
from overopt.base.sources import ModelSettings, locate
from overopt.functions import Function
from overopt.store import claims, manifest
from overopt.store import store as stores
from overopt.store.kept import StoredLedger
from overopt.store.keys import digest
from overopt.store.stage import BEGUN
from overopt.store.store import Store
from overopt.tasks import store as store_task
from overopt.training.settings import Trainer

TRAINER = Trainer(save_every=0)
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def _notes(caplog):
    caplog.set_level("INFO", "overopt")


def built(root, stage, log=lambda *_: None):
    store = Store(str(root))
    with store.in_use():
        return store.build(stage.lineage(), TRAINER, log)[-1]


def counting(during=lambda job, step: None, name="count", **description):
    """Three steps, each with a row, a line in the log and a saved state."""

    def body(job, **_):
        for step in range(job.resume.facts.get("step", 0) + 1, 4):
            during(job, step)
            append_jsonl(job.folder / "rows.jsonl", [{"step": step}])
            job.log("train", {"step": step})
            job.resume.reached({"step": step}.copy)
        return {"total": 3}

    return MadeUp(name, body, **description)


def steps(folder):
    return [row["step"] for row in support.rows(folder / "rows.jsonl")]


def overwrite(file, old, new):
    """In place, at the same size and with the same time of writing."""
    before, content = file.stat(), file.read_bytes()
    assert old in content and len(old) == len(new)
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        with file.open("r+b") as opened:
            opened.write(content.replace(old, new, 1))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def files(root):
    return stamps.stamps(root.rglob("*")), sorted(root.rglob("*"))


# Inputs that change


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in ("config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors", "train.log"):
        (folder / name).write_text('{"a": 1}')
    return SimpleNamespace(folder=folder, found=lambda: locate(ModelSettings(path=str(folder)), "gold.model.path"))


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "chat_template.jinja"])
@pytest.mark.parametrize("is_hashed", [False, True])
def test_a_model_that_changed_since_planning_is_refused(tmp_path, model, name, is_hashed):
    source = model.found()
    assert not is_hashed or source.identity
    overwrite(model.folder / name, b"1", b"2")
    with pytest.raises(UserError, match=f"gold.model.path: .*{name} has changed since this run began"):
        built(tmp_path / "store", counting(lambda *_: pytest.fail("it began"), gold=source))
    assert not list(tmp_path.glob("store/count-*"))


def test_a_log_beside_a_model_may_grow(tmp_path, model):
    stage = counting(lambda *_: append_jsonl(model.folder / "train.log", [{}]), gold=model.found())
    assert steps(built(tmp_path / "store", stage).folder) == [1, 2, 3]


def test_nothing_from_after_a_change_is_shown_or_gone_on_from(tmp_path, model):
    def replace(job, step):
        if step == 2:
            overwrite(model.folder / "model.safetensors", b"1", b"2")

    store, logged, redone = Store(str(tmp_path / "store")), {}, []
    with store.in_use():
        with pytest.raises(UserError, match="has changed"):
            store.build([counting(replace, gold=model.found())], TRAINER, logged.__setitem__)
        assert steps(Path(logged[BEGUN]["folder"])) == [logged["train"]["step"]] == [1]
    overwrite(model.folder / "model.safetensors", b"2", b"1")
    build = built(store.root, counting(lambda _, step: redone.append(step), gold=model.found()))
    assert (redone, steps(build.folder)) == ([2, 3], [1, 2, 3])


@pytest.mark.parametrize("then", ["finish", "save", "keep", "crash"])
def test_a_model_that_is_overwritten_during_a_stage_leaves_nothing(tmp_path, model, then):
    source, root = model.found(), tmp_path / "store"

    def body(job, gold):
        judges, others = job.ledger.kept({"judge": gold.identity}), job.ledger.kept({"target": "f"})
        overwrite(model.folder / "model.safetensors", b"1", b"2")
        others.put({b"key": 1}, 0)
        if then == "save":
            job.resume.reached(dict)
        elif then == "keep":
            judges.put({b"key": 1}, 0)
        elif then == "crash":
            raise RuntimeError("a library's own words")
        return {}

    with pytest.raises(UserError, match="has changed"):
        built(root, MadeUp("scored", body, gold=source))
    assert not [*root.glob("scored-*"), *root.glob(".building/*")]
    with closing(StoredLedger(root)) as ledger:
        assert ledger.kept({"judge": source.identity}).get([b"key"]) == {}
        assert ledger.kept({"target": "f"}).get([b"key"]) == {b"key": 1}


@pytest.mark.parametrize("method", ["ppo", "checkpoints"])
def test_golds_weights_replaced_during_a_run_are_not_stored_under_the_old_hash(
    overopt, tiny, tmp_path, monkeypatch, method
):
    from overopt.experiment.meter import Meter

    gold, sampled = shutil.copytree(tiny.gold, tmp_path / "gold"), Meter.sampled
    shutil.copytree(tiny.policy, tmp_path / "trained/checkpoint-2")
    more = f"method.path={tmp_path / 'trained'}" if method == "checkpoints" else f"proxy.model.path={tiny.gold}"

    def with_other_weights(*call):
        with (gold / "model.safetensors").open("r+b") as weights:
            weights.seek(-4, os.SEEK_END)
            weights.write(bytes(4))
        return sampled(*call)

    monkeypatch.setattr(Meter, "sampled", with_other_weights)
    with pytest.raises(UserError, match=r"gold.model.path: .*model.safetensors has changed"):
        overopt(f"method={method}", f"gold.model.path={gold}", more)
    assert not [*tmp_path.glob("store/optimize-*"), *tmp_path.glob("store/.building/*")]
    assert not any("samples" in document(file) for file in tmp_path.glob("store/kept-points/*/*.json"))


@dataclass
class Answers:
    file: Path
    identity = "as it was"


@pytest.mark.parametrize("kind", ["answers", "parent", "own"])
def test_a_file_that_changes_under_a_stage_stops_it(tmp_path, kind):
    answers, parent = Answers(support.write_rows(tmp_path / "rows.jsonl", [{"step": 1}])), counting(name="parent")

    def cut(job, step):
        folder = {"answers": tmp_path, "parent": job.read(parent), "own": job.folder}[kind]
        if step == 3:
            (folder / "rows.jsonl").write_text("")

    with pytest.raises(UserError, match=r"rows.jsonl .*while.*Repeat the command"):
        built(tmp_path / "store", counting(cut, answers=answers, parent=parent))
    assert steps(built(tmp_path / "store", counting(answers=answers, parent=parent)).folder) == [1, 2, 3]


def test_a_large_file_is_hashed_again_only_once_it_changes(tmp_path, monkeypatch):
    (file := tmp_path / "weights").write_text("1")
    monkeypatch.setattr(stamps, "_LARGE", 1)
    first = stamps.file_digest(file)
    with monkeypatch.context() as unread:
        unread.setattr(stamps.hashlib, "file_digest", None)
        assert stamps.file_digest(file) == first
    overwrite(file, b"1", b"2")
    assert stamps.file_digest(file) != first


@pytest.fixture(params=["file", "module"])
def reward(request, tmp_path, monkeypatch):
    """Its file, its function, and what makes this process like one that has not imported it."""
    (file := tmp_path / "edited_reward.py").write_text("def f(prompts, answers): return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def forget():
        for name in [name for name, each in list(sys.modules.items()) if vars(each).get("__file__") == str(file)]:
            del sys.modules[name]

    target = f"{file}:f" if request.param == "file" else "edited_reward.f"
    yield SimpleNamespace(file=file, function=lambda: Function("gold._target_", target), forget=forget)
    forget()


def test_an_edit_during_a_sweep_keeps_old_code_from_the_new_identity(reward):
    running = reward.function()
    planned = running.identity
    overwrite(reward.file, b"1", b"2")
    assert (running.identity, running.load()([], [])) == (planned, 1)
    assert "once" in reward.function().identity
    reward.forget()
    fresh = reward.function()
    assert fresh.load()([], []) == 2
    assert fresh.identity["sources"] != planned["sources"]


def test_a_rank_refuses_a_function_that_was_edited_since_planning(reward):
    planned = reward.function()
    planned.load()
    reward.forget()
    assert pickle.loads(pickle.dumps(planned)).load()([], []) == 1
    overwrite(reward.file, b"1", b"2")
    reward.forget()
    with pytest.raises(UserError, match=r"gold._target_: the file of .* has changed since this run began"):
        pickle.loads(pickle.dumps(planned)).load()


def test_an_edit_during_a_slow_import_gets_no_result_of_the_old_code(reward):
    edit = "import pathlib; pathlib.Path(__file__).write_text('def f(prompts, answers): return 2')\n"
    reward.file.write_text(reward.file.read_text() + edit)
    assert "once" in reward.function().identity


def test_data_templates_and_rubrics_stay_as_they_were_planned(tiny, tmp_path):
    from overopt.tasks import curve

    texts = {
        "data.txt": "\n".join(support.CORPUS[:30]),
        "chat.jinja": "{% for each in messages %}{{ each.content }}\n{% endfor %}",
        "rubric.txt": "Good?",
    }
    (data, template, rubric) = paths = [tmp_path / name for name in texts]
    for path in paths:
        path.write_text(texts[path.name])
    settings = [
        *tiny.overrides,
        f"data.path={data}",
        "data.layout=prompts",
        "template=chat",
        f"template.file={template}",
    ]
    found = support.inputs(*settings, "gold=judge", f"gold.model.path={tiny.policy}", f"gold.rubric={rubric}")
    stages = curve.plan(found).lineage()
    for path in paths:
        path.unlink()
    on_a_rank = pickle.loads(pickle.dumps(stages))
    assert on_a_rank[-1].describe(dict.fromkeys(on_a_rank, ""), TRAINER) == stages[-1].describe(
        dict.fromkeys(stages, ""), TRAINER
    )


# Versions and damage


def test_a_stage_keeps_the_versions_and_the_device_that_built_it(tmp_path, monkeypatch):
    first = built(tmp_path, counting())
    assert (first.facts["versions"]["numpy"], first.facts["device"]) == (version("numpy"), "cpu")
    monkeypatch.setattr("numpy.__version__", "99")
    again = built(tmp_path, counting())
    assert (again.reused, again.facts) == (True, first.facts)
    assert built(tmp_path, counting(seed=1)).facts["versions"]["numpy"] == "99"


DAMAGES = {
    "emptied": lambda file: file.write_text(""),
    "cut": lambda file: file.write_text(file.read_text()[:-3]),
    "shortened": lambda file: file.write_text("".join(file.read_text().splitlines(True)[:-1])),
    "removed": Path.unlink,
    "changed": lambda file: overwrite(file, b": 3", b": 4"),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["rows.jsonl", "log.jsonl", "stage.json"])
def test_a_damaged_file_is_noticed_and_its_stage_rebuilt(tmp_path, caplog, name, damage):
    first, logged = built(tmp_path, counting()), []
    DAMAGES[damage](first.folder / name)
    before = files(tmp_path)
    assert not Store(str(tmp_path)).survey(counting(), TRAINER)
    assert files(tmp_path) == before
    caplog.clear()
    again = built(tmp_path, counting(), lambda section, row: logged.append(row.get("step")))
    assert f"{first.folder} is damaged" in caplog.text
    assert (again.reused, again.content, list(filter(None, logged))) == (False, first.content, [1, 2, 3])
    assert built(tmp_path, counting()).reused
    assert not list(tmp_path.glob(".building/*"))


def test_a_released_stages_cut_log_and_changed_content_are_noticed(tmp_path):
    for folder in (fixture.unpack(tmp_path) / "store").glob("[a-z]*-*"):
        own = min(manifest.checked(folder)["sizes"])
        log, content = (folder / "log.jsonl").read_text(), (folder / own).read_bytes()
        for damage in ("emptied", "cut", "shortened") if log else ():
            DAMAGES[damage](folder / "log.jsonl")
            with pytest.raises(manifest.Damaged, match=r"log\.jsonl"):
                manifest.checked(folder)
            (folder / "log.jsonl").write_text(log)
        (folder / own).write_bytes(content[::-1])
        with pytest.raises(manifest.Damaged):
            manifest.checked(folder)


def test_a_damaged_stage_is_removed_only_when_its_last_user_ends(tmp_path):
    user = Store(str(tmp_path))
    with user.in_use():
        (first,) = user.build([counting()], TRAINER, lambda *_: None)
        (first.folder / "log.jsonl").write_text("")
        assert not built(tmp_path, counting()).reused
        assert [steps(old) for old in tmp_path.glob(".building/*")] == [[1, 2, 3]] == [steps(first.folder)]
    assert not list(tmp_path.glob(".building/*"))


# Nodes


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Starts building on a node, and returns once that holds at its second step, with its rows open."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(claims, "_POLL", 0.01)
    started = []

    def start(host="other", trainer=TRAINER):
        ours, theirs = FORK.Pipe()

        def hold(job, step):
            if step == 2:
                with (job.folder / "rows.jsonl").open("a") as rows:
                    theirs.send("holding")
                    rows.write(theirs.recv())

        def work():
            socket.gethostname, store = lambda: host, Store(str(tmp_path))
            try:
                with store.in_use():
                    store.build(counting(hold, parent=counting(name="parent")).lineage(), trainer, lambda *_: None)
                theirs.send("finished")
            except UserError as error:
                theirs.send(str(error))

        def reply():
            assert ours.poll(60)
            return ours.recv()

        started.append(process := FORK.Process(target=work))
        process.start()
        assert reply() == "holding"
        return SimpleNamespace(pid=process.pid, go_on=ours.send, reply=reply)

    yield start
    for process in started:
        process.kill()
        process.join()


def needed(root):
    """Builds what a `node` does. Returns the build, and the steps that were done here."""
    done = []
    return built(root, counting(lambda _, step: done.append(step), parent=counting(name="parent"))), done


def prune(root):
    config = SimpleNamespace(store=str(root), prune=SimpleNamespace(days=-1, confirm=True))
    store_task.run(config, SimpleNamespace(folder=root))


def test_a_node_leaves_alone_what_another_builds_and_uses(node, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "_BEATS", 600)
    other = node(trainer=Trainer())  # which saves no state, so its draft looks abandoned
    for claim in tmp_path.rglob("*.claim"):
        os.utime(claim, (0, 0))  # its clock is far behind
    built(tmp_path, counting(name="unrelated"))
    prune(tmp_path)
    assert [folder.name.partition("-")[0] for folder in tmp_path.glob("[a-z]*-*")] == ["parent"]
    other.go_on("")
    assert other.reply() == "finished"
    assert steps(next(tmp_path.glob("count-*"))) == [1, 2, 3]


def test_two_nodes_build_a_stage_once_and_one_says_whom_it_waits_for(node, tmp_path, monkeypatch):
    other, said = node(), []
    monkeypatch.setattr(claims, "note", lambda message: (said.append(message), other.go_on("")))
    build, done = needed(tmp_path)
    assert (build.reused, done, steps(build.folder), other.reply()) == (True, [], [1, 2, 3], "finished")
    assert f"count: waiting for process {other.pid} on other" in said[0]
    assert "60 seconds" in said[0]


@pytest.mark.parametrize(("host", "patience"), [("other", 0.3), (socket.gethostname(), 3600.0)], ids=["other", "same"])
def test_a_dead_jobs_stage_is_taken_over(node, tmp_path, monkeypatch, host, patience):
    monkeypatch.setattr(claims, "PATIENCE", patience)
    os.kill(pid := node(host).pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    monkeypatch.setattr(claims, "note", pytest.fail if host != "other" else print)
    build, done = needed(tmp_path)
    assert (done, steps(build.folder)) == ([2, 3], [1, 2, 3])


def test_what_a_dead_node_used_is_pruned(node, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE", 0.5)
    os.kill(node().pid, signal.SIGKILL)
    prune(tmp_path)
    assert not [*tmp_path.glob("[a-z]*-*"), *tmp_path.glob(".building/*")]


def test_a_job_that_lost_its_claim_neither_writes_on_nor_finishes(node, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE", 0.3)
    other = node()
    os.kill(other.pid, signal.SIGSTOP)

    def wake(job, step):
        if step == 3:
            os.kill(other.pid, signal.SIGCONT)
            other.go_on('{"step": 99}\n')
            assert "lost its claim" in other.reply()

    monkeypatch.setattr(claims, "_BEATS", 1000)
    build = built(tmp_path, counting(wake, parent=counting(name="parent")))
    assert steps(build.folder) == [row["step"] for _, row in build.logged()] == [1, 2, 3]


def test_a_whole_stage_that_a_node_saw_late_stays(tmp_path, monkeypatch):
    first, is_dir = built(tmp_path, counting()), Path.is_dir
    monkeypatch.setattr(Path, "is_dir", lambda path: path != first.folder and is_dir(path))
    assert not built(tmp_path, counting()).reused
    assert stamps.stamps(first.stamps) == first.stamps != {}


def test_a_rank_waits_to_see_a_finished_stage(tmp_path, monkeypatch, capsys):
    first = built(tmp_path, counting())
    hidden, of_main = first.folder.rename(tmp_path / "hidden"), [(True, first.key), first] * 2
    monkeypatch.setattr(ranks, "_index", 1)
    monkeypatch.setattr(ranks, "from_main", lambda _: of_main.pop(0))
    with monkeypatch.context() as never, pytest.raises(UserError, match=r"rank 1 can't see .* must share the store"):
        never.setattr(stores, "VISIBLE_WITHIN", 0)
        Store(str(tmp_path)).build([counting()], TRAINER, print)
    monkeypatch.setattr(claims, "refresh", lambda _: hidden.rename(first.folder))
    assert Store(str(tmp_path)).build([counting()], TRAINER, print)[0].content == first.content
    assert "rank 1: waiting up to 120 seconds" in capsys.readouterr().err


def test_nodes_share_kept_scores_and_write_only_their_own_file(tmp_path, monkeypatch):
    def kept(host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return ledger.kept({})

    (tmp_path / "kept-scores").mkdir()
    with closing(sqlite3.connect(tmp_path / f"kept-scores/{digest([{}])[:20]}.sqlite")) as earlier:
        earlier.executescript(
            "PRAGMA user_version = 1; CREATE TABLE results (key BLOB PRIMARY KEY, result TEXT) WITHOUT ROWID;"
            "INSERT INTO results VALUES (x'00', '[0.25]')"
        )
    with closing(StoredLedger(tmp_path)) as ledger:
        one, two, asked = kept("one"), kept("two"), [b"\0", b"a", b"b"]
        one.put({b"a": [0.125]}, 0)
        (file,) = tmp_path.glob("kept-scores/*.one.sqlite")
        (journal := Path(f"{file}-journal")).write_text("as if a write were under way")
        before = stamps.stamps([file, journal])
        two.put({b"b": [2]}, 0)
        assert two.get(asked) == {b"\0": [0.25], b"a": [0.125], b"b": [2]}
        assert stamps.stamps([file, journal]) == before
        overwrite(file, b"0.125", b"0.925")
        assert two.get(asked).keys() == {b"\0", b"b"}
        file.write_text("torn")
        assert two.get(asked).keys() == {b"\0", b"b"}
