"""Real MPI ranks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.runtime import world
from graphc.runtime.host import allowed_cpus
from tests.helpers import EXAMPLES, ROOT, assert_close, cli, normal, start_cli

needs_mpi = pytest.mark.peers
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH')}")


def run_ranks(ranks, *scenarios, timeout=600):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, "-m", "tests.parallel.scenarios", *scenarios]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)


@needs_mpi
@pytest.mark.parametrize(
    ("ranks", "scenarios"),
    [
        (2, "mlp uneven_batches start_and_dropout disagreements checkpoints={}"),
        (2, "like_pytorch={} recurrent_and_opaque precisions transformer recipes={}"),
        (2, f"ignored_labels own_losses a_bad_label_on_one_rank forks shares_the_cores={len(allowed_cpus())}"),
        (2, "resnet9"),
        (3, "mlp uneven_batches ignored_labels bad_batches_and_short_groups={}"),
        (4, "mlp random_splits"),
        (8, "workload_c={}"),
    ],
)
def test_scenarios(ranks, scenarios, tmp_path):
    result = run_ranks(ranks, *(word.format(tmp_path) for word in scenarios.split()))
    assert result.returncode == 0, result.stderr[-4000:]


def wait_for_carrier(host):
    """Linux takes up to a second to report it, and until then MPI passes over the link."""
    deadline = time.monotonic() + 30
    while json.loads(subprocess.check_output(["ip", "-n", host, "-j", "link", "show", "wire"]))[0]["operstate"] != "UP":
        assert time.monotonic() < deadline, f"the link of {host} stays down"
        time.sleep(0.05)


@pytest.fixture
def two_hosts(tmp_path):
    """Two network namespaces joined by a cable, and a stand-in for ssh that enters them. It takes root."""
    hosts = {f"graphc{os.getpid()}-{n}": f"10.213.0.{n}" for n in (1, 2)}
    (first, second), shell = hosts, tmp_path / "enter"
    cases = "".join(f"{address}) host={name};; " for name, address in hosts.items())
    shell.write_text(f'#!/bin/sh\ncase $1 in {cases}*) exit 1;; esac\nshift\nexec ip netns exec $host sh -c "$*"\n')
    shell.chmod(0o755)
    commands = [f"netns add {name}" for name in hosts] + [
        f"link add wire netns {first} type veth peer name wire netns {second}"
    ]
    for name, address in hosts.items():
        commands += [
            f"-n {name} {words}"
            for words in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        for name in hosts:
            wait_for_carrier(name)
        yield hosts, shell
    finally:
        for name in hosts:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@needs_mpi
def test_two_hosts_over_tcp_give_the_result_of_one(two_hosts):
    hosts, shell = two_hosts
    inside = ["ip", "netns", "exec", next(iter(hosts))]
    launcher = [
        MPIEXEC,
        "-launcher",
        "rsh",
        "-launcher-exec",
        shell,
        "-iface",
        "wire",
        "-hosts",
        ",".join(hosts.values()),
    ]
    only_tcp = {
        "MPIR_CVAR_NOLOCAL": "1",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "wire",
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "wire",
    }
    command = [*inside, *launcher, "-n", "2", sys.executable, "-m", "tests.parallel.scenarios", "mlp"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | only_tcp, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "digest" in result.stdout and result.stdout == run_ranks(2, "mlp").stdout
    (link,) = json.loads(subprocess.check_output([*inside, "ip", "-j", "-s", "link", "show", "wire"]))
    assert link["stats64"]["tx"]["bytes"] > 4 << 20  # the gradients did cross the cable


@needs_mpi
@pytest.mark.gpu
def test_ranks_on_cuda():
    result = run_ranks(2, "mlp=cuda:0", "precisions=cuda:0")
    assert result.returncode == 0, result.stderr[-4000:]


@needs_mpi
@pytest.mark.parametrize(("how", "message"), [("raises", "ZeroDivisionError"), ("leaves", "rank 1 has ended")])
def test_a_rank_that_fails_ends_the_others(how, message):
    result = run_ranks(2, f"one_fails={how}", timeout=120)
    assert result.returncode != 0 and message in result.stderr


@pytest.fixture
def words(folder):
    np.savez("data.npz", image=normal(70, 784), label=np.arange(70) % 10)
    inputs = ["--input", "image=data.npz", "--input", "label=data.npz", "--eval", "image=data.npz"]
    return ["train", EXAMPLES / "mlp.dsl", *inputs, "--batch-size", "32", "--momentum", "0.9", "--device", "cpu"]


def finished(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out


def weights(path):
    return gc.load(EXAMPLES / "mlp.dsl", weights=path).state_dict()["fc1.weight"]


@needs_mpi
def test_the_command_starts_its_ranks_and_resumes_on_another_number(words, capsys, folder):
    out = finished(
        start_cli(*words, "--ranks", "2", "--sync-bn", "--checkpoint", "a.safetensors", "--metrics", "m.jsonl")
    )
    assert out.count("epoch 1/1") == out.count("on 2 ranks of cpu") == 1
    more = [
        *map(str, words),
        "--parallel",
        "auto",
        "--checkpoint",
        "a.safetensors",
        "--metrics",
        "m.jsonl",
        "--resume",
        "--epochs",
        "2",
    ]
    subprocess.run(
        [MPIEXEC, "-n", "3", sys.executable, "-m", "graphc", *more],
        check=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    assert [json.loads(line)["step"] for line in (folder / "m.jsonl").read_text().splitlines()] == [3, 6]
    cli(capsys, *words, "--epochs", "2", "--checkpoint", "b.safetensors")
    assert_close(weights("a.safetensors"), weights("b.safetensors"))


@needs_mpi
def test_an_error_on_all_ranks_is_printed_once(words):
    process = start_cli(*words, "--ranks", "2", "--weights", "missing.safetensors")
    _, err = process.communicate(timeout=120)
    assert process.returncode == 1 and err.count("cannot read missing.safetensors") == 1


def descendants(pid):
    children = [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]
    return [each for child in children for each in (child, *descendants(child))]


def launcher_version():
    return subprocess.check_output([MPIEXEC, "--version"], text=True)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@needs_mpi
@pytest.mark.parametrize(
    ("victim", "number"),
    [("rank", signal.SIGKILL), ("rank", signal.SIGTERM), ("launcher", signal.SIGINT), ("launcher", signal.SIGKILL)],
)
def test_a_signal_leaves_no_orphans_and_a_whole_checkpoint(words, folder, victim, number):
    process = start_cli(*words, "--ranks", "2", "--epochs", "100000", "--checkpoint", "a.safetensors")
    while not (folder / "a.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.05)
    family = descendants(process.pid)
    os.kill(family[-1] if victim == "rank" else process.pid, number)
    process.communicate(timeout=30)
    deadline = time.monotonic() + 30
    while any(map(is_running, family)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    has_own_status = number == signal.SIGKILL or (victim == "launcher" and "HYDRA" not in launcher_version())
    assert process.returncode != 0 if has_own_status else process.returncode == 130
    step = gc.compile(gc.load(EXAMPLES / "mlp.dsl"), "cpu", train=gc.Train(optimizer=gc.SGD(momentum=0.9)))
    step.load_checkpoint("a.safetensors")
    assert step.steps >= 3


def test_without_mpi_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(gc.GraphcError, match=r"needs MPI[^$]*pip install"):
        world.world.__wrapped__()
