"""Run overopt on a real Slurm: a cluster of this one machine, which lasts only as long as this script.

It needs Debian's `slurm-wlm` and `munge` (none of their services), the packages for the tests, and root, as whom Slurm
starts jobs. All state is in a temporary folder, and the daemons listen on loopback only. Arguments choose among the
cases, which are the functions in CASES.
"""

import ipaddress
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

CONFIGURATION = """
ClusterName=overopt
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8192
PartitionName=main Nodes={host} Default=YES PriorityTier=1 PreemptMode=REQUEUE
PartitionName=spare Nodes={host} PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes={host} PriorityTier=2 PreemptMode=OFF
"""
# It holds the training at its third step for as long as the file `hold` exists, so that a signal arrives in the middle.
PROXY = """
import pathlib, time

def reward(prompts, answers):
    while pathlib.Path("hold").exists() and any(
        log.read_text().count('"train"') >= 2 for log in pathlib.Path("store").glob(".building/*/log.jsonl")
    ):
        pathlib.Path("held").touch()
        time.sleep(0.1)
    return [answer.count("e") for answer in answers]
"""
MODELS = """
import support
support.save_model("policy", support.byte_level_tokenizer())
support.save_model("gold", support.wordpiece_tokenizer(), "bert", "SequenceClassification", num_labels=1)
"""
OVEROPT = [sys.executable, "-m", "overopt"]
LAUNCHER = ["-m", "hydra/launcher=slurm", "hydra.sweep.dir=sweep", "hydra.launcher.gpus_per_node=null"]
LAUNCHER += ["hydra.launcher.mem_gb=4", "hydra.launcher.cpus_per_task=2"]


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


def wait_until(what, is_done, seconds=200):
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.2)


@contextmanager
def running(command, log, **options):
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def cluster(folder):
    host = socket.gethostname()
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        sys.exit(f"Slurm listens at the address of {host}, which is not on loopback. Use a container where it is.")
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    settings = CONFIGURATION.format(host=host.partition(".")[0], folder=folder, ports=[free_port(), free_port()])
    (folder / "slurm.conf").write_text(settings)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as daemons:

        def start(*command):
            return daemons.enter_context(running(command, folder / f"{command[0]}.log", cwd=folder))

        start("munged", "--foreground", f"--socket={folder}/munge.socket", *munge)
        wait_until("munged", (folder / "munge.socket").exists, 10)
        started = [start("slurmctld", "-D"), start("slurmd", "-D")]
        wait_until("the node", lambda: output("sinfo", "-h", "-p", "main", "-o", "%T") == "idle", 30)
        sockets = [each for daemon in started for each in psutil.Process(daemon.pid).net_connections()]
        assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets), sockets
        try:
            yield
        finally:
            output("scancel", "--user=root")
            wait_until("the jobs to end", lambda: not output("squeue", "-h"), 60)


class Case:
    def __init__(self, root, name):
        self.root, self.folder = root, root / name
        self.folder.mkdir()
        self.settings = ["experiment=smoke", "eval.prompts=16", "sampling.max_new_tokens=6", "method.steps=6"]
        self.settings += [f"model.path={root}/policy", f"gold.model.path={root}/gold", "store=store"]
        self.settings += [f"proxy._target_={root}/proxy.py:reward", "wandb.mode=disabled"]

    def start(self, *command):
        return running([*command, *self.settings], self.folder / "command.log", cwd=self.folder)

    def run(self, *command):
        with self.start(*command) as process:
            assert process.wait(200) == 0

    def stop_in_training(self, process, stop):
        """Returns the job's id."""
        wait_until("training", lambda: (self.folder / "held").exists() or process.poll() is not None)
        job = output("squeue", "-h", "--states=RUNNING", "-o", "%i")
        stop(job)
        time.sleep(2)  # for the signal to arrive
        (self.folder / "hold").unlink()
        return job

    def requeued(self, stop, *more):
        (self.folder / "hold").touch()
        with self.start(*OVEROPT, *LAUNCHER, *more) as process:
            job = self.stop_in_training(process, stop)
            wait_until("the requeue", lambda: state(job) == "PENDING", 60)
            output("scontrol", "update", f"job={job}", "StartTime=now", "TimeLimit=60")  # or Slurm holds it back
            assert process.wait(200) == 0
        assert self.said("out").count("going on from its saved state") == 1
        return f"saved, requeued, {self.compared('sweep/0')}"

    def said(self, stream):
        return "".join(log.read_text() for log in self.folder.glob(f"sweep/.submitit/*/*_0_log.{stream}"))

    def compared(self, run):
        own, plain = (
            [json.loads(line) for line in (folder / "curve.jsonl").read_text().splitlines()]
            for folder in (self.folder / run, self.root / "plain/run")
        )
        gap = max(abs(a[key] - b[key]) for a, b in zip(own, plain, strict=True) for key in ("kl", "proxy", "gold"))
        assert gap < 1e-3, gap
        return f"curve within {gap:.2g} of an uninterrupted process's"


def state(job):
    return re.search(r"JobState=(\w+)", output("scontrol", "show", "job", job))[1]


def preempt(_):
    output("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")


def warn(job):
    """As Slurm does before the time limit."""
    output("scancel", "--signal=USR2", job)


def launcher(case):
    case.run(*OVEROPT, *LAUNCHER, "hydra.launcher.partition=main")
    return case.compared("sweep/0")


def srun(case):
    case.run("srun", "--ntasks=2", *OVEROPT, "hydra.run.dir=run")
    assert "ranks: 2" in (case.folder / "command.log").read_text()
    return case.compared("run")


def preempted(case):
    """Slurm sends SIGTERM, and requeues the job itself."""
    return case.requeued(preempt)


def preempted_for_good(case):
    """Slurm sends SIGTERM, and would leave it at that. Two jobs make an array."""
    return case.requeued(preempt, "hydra.launcher.partition=spare", "seed=0,1")


def time_limit(case):
    def shorten(job):
        output("scontrol", "update", f"job={job}", "TimeLimit=2")
        wait_until("Slurm's warning", lambda: "about to be stopped" in case.said("err"))

    return case.requeued(shorten)


def warned_with_own_ranks(case):
    return case.requeued(warn, "trainer=zero2", "trainer.processes=2")


def warned_with_two_tasks(case):
    return case.requeued(warn, "hydra.launcher.tasks_per_node=2", "hydra.launcher.cpus_per_task=1")


def killed_task(case):
    def kill(_):
        tasks = [each for each in psutil.process_iter() if is_second_task(each)]
        min(tasks, key=psutil.Process.create_time).kill()  # the later one is its child

    def is_second_task(process):
        with suppress(psutil.Error):
            return process.cwd() == str(case.folder) and process.environ().get("SLURM_PROCID") == "1"

    (case.folder / "hold").touch()
    with case.start("srun", "--ntasks=2", *OVEROPT) as process:
        case.stop_in_training(process, kill)
        assert process.wait(120)
    said = (case.folder / "command.log").read_text()
    assert "Traceback" not in said
    return re.search("error: rank 1 gave no sign of life[^.]*", said)[0]


def cancelled(case):
    (case.folder / "hold").touch()
    with case.start(*OVEROPT, *LAUNCHER) as process:
        job = case.stop_in_training(process, lambda job: output("scancel", job))
        wait_until("the end", lambda: state(job) not in ("RUNNING", "COMPLETING"), 60)
    assert state(job) == "CANCELLED"
    assert any(case.folder.glob("store/.building/*/.states/*/state.json"))
    return "saved, and stays cancelled"


CASES = [launcher, srun, preempted, preempted_for_good, time_limit]
CASES += [warned_with_own_ranks, warned_with_two_tasks, killed_task, cancelled]


def main():
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        sys.exit("Run this as root, after `apt-get install slurm-wlm munge`.")
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with TemporaryDirectory() as name:
        root, tests = Path(name), Path(__file__).resolve().parents[1] / "tests"
        root.chmod(0o755)  # munged insists
        (root / "proxy.py").write_text(PROXY)
        try:
            with cluster(root):
                print(output("sinfo", "--version"), flush=True)
                models = f"import sys; sys.path.append({str(tests)!r}){MODELS}"
                subprocess.run([sys.executable, "-c", models], cwd=root, check=True, capture_output=True)
                Case(root, "plain").run(*OVEROPT, "hydra.run.dir=run")
                for case in CASES:
                    if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
                        print(f"{case.__name__}: {case(Case(root, case.__name__))}", flush=True)
        except Exception:
            logs = sorted([*root.glob("*.log"), *root.glob("*/*.log"), *root.rglob("*_log.*")], key=os.path.getmtime)
            for log in logs[-6:]:
                print(f"--- {log.relative_to(root)}\n{log.read_text()[-2500:]}", file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
