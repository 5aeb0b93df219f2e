"""The trial, over stand-ins in which one kernel or engine is broken, and on a real GPU."""

import io
import re
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.driver.compiling import trial_process
from graphc.driver.compiling.proving import keys_of
from graphc.driver.compiling.stock_forms import graph_of_one
from graphc.ir import Lazy
from graphc.runtime.cpu import Cpu
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.cudnn_operations import problem_of
from graphc.runtime.cuda.engines import CUBLAS
from graphc.runtime.cuda.gpu import gpu_at, kernel_name
from graphc.runtime.cuda.verdicts import CAPTURE, Verdicts, verdicts_on
from graphc.runtime.devices import settings_for
from graphc.runtime.memory import upload
from graphc.runtime.settings import Settings
from graphc.trial.attempts import Attempts
from graphc.trial.comparison import compare
from graphc.trial.examples import smooth_network
from graphc.trial.kernels import judge_kernels
from tests.cuda import faults
from tests.cuda.networks import EMBEDDING, NAMES, cuda_plan, feeds_for, network, precisions_for, training
from tests.cuda.stand_ins import compile_for_host
from tests.helpers import assert_close, assert_same, cli, normal

pytestmark = pytest.mark.peers
FAULTS = {"wrong": "differed from", "crash": "crashed with SIGSEGV", "hang": "did not end within", "plan": "failed ("}


def net(b):
    x = gc.nn.conv2d(b.input("x", gc.f32["N", 3, 6, 6]), faults.WIDTH, 3, pad=1, bias=False, name="first")
    return gc.nn.linear(gc.nn.flatten(gc.nn.tanh(x)), 4, name="last")


def batch(rows=3, seed=0):
    return {"x": normal(rows, 3, 6, 6, seed=seed), "label": normal(rows, 4, seed=seed + 100)}


def step_on(device="cpu", **options):
    return gc.compile(gc.load(net, {"N": 3}), device, train=gc.Train(gc.MSE(), gc.SGD(0.1)), **options)


def transposing_kernel():
    """The name of the kernel that takes the images to channels-last."""
    plan = compiler_for(gc.load(net, {"N": 3}), "cuda", train=gc.Train(gc.MSE(), gc.SGD(0.1))).plan()
    return next(kernel_name(each) for node, each in plan.generated.items() if node.inputs == (plan.graph.inputs["x"],))


@pytest.fixture
def broken(monkeypatch, tmp_path):
    """Gives a function that starts afresh, as a new process would, with a fault here and in the trial's process."""
    monkeypatch.setenv("TRIALS", str(log := tmp_path / "trials"))
    monkeypatch.setattr("graphc.runtime.cuda.verdicts.user_cache", stored := FakeCache())
    log.touch()

    def start(victim="nothing", fault="none"):
        monkeypatch.setattr(trial_process, "COMMAND", (sys.executable, "-m", "tests.cuda.faults", victim, fault))
        monkeypatch.setattr(trial_process, "ATTEMPT_SECONDS", 10 if fault == "hang" else 300)
        driver = faults.install(monkeypatch, victim, fault)
        return SimpleNamespace(driver=driver, stored=stored, trials=lambda: log.read_text().count("started"))

    yield start
    gpu_at.cache_clear()


class FakeCache(dict):
    """It keeps the verdicts of one test apart, while compiled kernels stay in the real cache."""

    def read(self, kind, key):
        return self.get(key)

    def write(self, kind, key, contents):
        self[key] = contents


def trains_rightly(sizes=(3,) * 5, **options):
    """Return the program and what it has said, once its steps have matched those of the CPU's kernels."""
    with warnings.catch_warnings(record=True, action="always") as said:
        step, expected = step_on(target="cuda", **options), step_on()
        for seed, rows in enumerate(sizes):
            assert_close(step.run(batch(rows, seed)), expected.run(batch(rows, seed)))
    assert_close(step.state_dict(), expected.state_dict())
    return step, [str(each.message) for each in said]


def kernels_of(step):
    (plan,) = step._executor.machine.loaded
    return [kernel_name(kernel) if kernel.launches else node.op.name for node, kernel in plan.generated.items()]


def test_sound_kernels_pass_in_silence_and_are_replayed_as_cuda_graphs(broken):
    machine = broken()
    step, said = trains_rightly()
    assert not said and machine.trials() == 1 and machine.driver.graphs
    assert {transposing_kernel(), "cudnn_forward", "cublas_product"} <= set(kernels_of(step))
    # A range has other kernels. Its sizes then share them, and the engines of its bounds.
    trains_rightly([6, 5, 5, 5, 5, 6])
    assert machine.trials() == 2


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("victim", ["kernel", "engine 7"])
def test_what_fails_is_replaced_and_remembered(broken, victim, fault):
    machine = broken(victim := transposing_kernel() if victim == "kernel" else victim, fault)
    step, (line,) = trains_rightly()
    assert FAULTS[fault] in line and "\n" not in line and "at first" in line
    assert ("cuDNN's engine 7 as cudnn_forward" if victim == "engine 7" else "stock kernels compute it") in line
    assert victim not in kernels_of(step) and "cudnn_forward" in kernels_of(step)
    trials = machine.trials()
    broken(victim, fault)
    assert not trains_rightly()[1] and machine.trials() == trials


def test_a_failed_kernel_of_an_op_that_is_not_fused_is_replaced(broken):
    model = gc.load(lambda b: gc.nn.tanh(gc.nn.pad(b.input("x", gc.f32[3]), [1], [2])))
    kernels = {node.op.name: kernel_name(x) for node, x in compiler_for(model, "cuda").plan().generated.items()}
    broken(kernels["pad"] + "_1", "wrong")  # its second launch
    with pytest.warns(UserWarning, match="differed from the stock kernels"):
        program = gc.compile(model, "cpu", target="cuda")
        assert_close(program.run({"x": normal(3)})["output"], np.tanh(np.pad(normal(3), (1, 2))))
    assert kernels_of(program) == [kernels["fused"]]


def test_the_injected_faults_do_give_wrong_numbers_without_the_trial(broken):
    for victim in transposing_kernel(), "engine 7":
        machine = broken(victim, "wrong")
        with pytest.raises(AssertionError, match="relative error"):
            trains_rightly(kernels="generated")
        assert not machine.trials()


def test_with_no_engine_left_a_convolution_is_stock_also_in_a_tuned_file(broken, tmp_path):
    broken("engines", "wrong")
    step, said = trains_rightly()
    assert len(said) == 3 and "no engine that passed" in said[2] and "cudnn_forward" not in kernels_of(step)
    assert step.report.arena_bytes == step._executor.machine.arena.size
    step.save(tmp_path / "step.onnx")
    opened = gc.open(tmp_path / "step.onnx", "cpu")
    assert "cudnn_forward" not in kernels_of(opened) and "cudnn_backward_filter" in kernels_of(opened)
    assert_close(opened.run(batch()), step.run(batch()))


@pytest.mark.parametrize("fault", ["wrong", "crash"])
def test_if_cuda_graphs_fail_kernels_are_launched_one_by_one(broken, fault):
    machine = broken("graphs", fault)
    step, (line,) = trains_rightly()
    assert "launched one by one" in line and not machine.driver.graphs and "cudnn_forward" in kernels_of(step)


def test_with_no_trial_nothing_generated_runs_and_nothing_is_remembered(broken, monkeypatch):
    broken()
    monkeypatch.setattr(trial_process, "COMMAND", (sys.executable, "-c", "raise SystemExit('the GPU is taken')"))
    step, (line,) = trains_rightly()
    assert "the GPU is taken" in line and not kernels_of(step)
    broken()
    assert "cudnn_forward" in kernels_of(trains_rightly()[0])


def test_a_size_in_a_range_that_no_engine_takes_gets_stock_kernels(broken):
    broken(fault="size")
    _, (line,) = trains_rightly([6, 5, 6, 5])
    assert "cudnn_forward for f32[5, 6, 6, 5]" in line and "stock kernels compute it" in line


def test_a_lack_of_memory_is_not_remembered(broken):
    broken("engines", "memory")
    assert "cudnn_forward" not in kernels_of(trains_rightly([3])[0])
    broken("engine 0")
    step, said = trains_rightly([3])
    assert "cudnn_forward" in kernels_of(step) and not said


def test_a_graph_waits_for_all_of_a_workspace_that_an_engine_may_use(host_gpu):
    step = step_on(target="cuda", kernels="generated")
    step.run(batch(5))
    ((plan, loaded),) = step._executor.machine.loaded.items()
    node = next(node for node in plan.kernels if node.op.name == "cudnn_forward")
    allowed = problem_of(node, {"N": 5}, plan.graph.bounds).workspace_bytes
    assert allowed > node.inputs[-1].type.bind({"N": 5}).nbytes
    assert allowed in [size for _, size in loaded.bindings._calls._work(node).writes]


@pytest.mark.parametrize("fill", [-1e4, -1e9, -np.inf])
def test_a_masks_fill_hides_no_error(fill):
    expected = np.array([0.5, fill, 3, 0], "f")
    slots = upload(
        Cpu(), {"expected": Lazy.of(expected), "actual": Lazy.of(expected + np.array([0, 0, 1e-4, 0.01], "f"))}
    )
    assert compare(slots["actual"], slots["expected"], 2e-4).wrong == 1


@pytest.mark.parametrize("expected", [np.array([2**30, 5], "i4"), np.array([2**60, 5], "u8"), np.array([1e9, 5])])
def test_the_low_bits_of_wide_types_count(expected):
    actual = expected + np.array([1, 0], expected.dtype)
    slots = upload(Cpu(), {"expected": Lazy.of(expected), "actual": Lazy.of(actual)})
    assert compare(slots["actual"], slots["expected"]).wrong == 1


def test_a_kernel_is_tried_with_its_flag_true_and_false(host_gpu, monkeypatch):
    model = gc.load(
        lambda b: gc.nn.where(b.input("flag", gc.boolean[()]), 0.0, gc.nn.tanh(b.input("x", gc.f32[8])) * 2)
    )
    (node,) = compiler_for(model, "cuda").plan().generated
    monkeypatch.setattr(
        nvidia, "cached_cubin", lambda source, capability: compile_for_host(source.replace("tanhf", "sinf"))
    )
    verdicts = Verdicts(gpu_at(0))
    judge_kernels({"key": graph_of_one(node, {})}, Settings(), Attempts(verdicts, gpu_at(0), io.StringIO()))
    assert "differed" in verdicts["key"].fault


def test_a_full_gpu_is_tried_in_the_hosts_memory(broken):
    broken("engine 7", "full")
    step, said = trains_rightly()
    assert not said and {transposing_kernel(), "cudnn_forward"} <= set(kernels_of(step))
    assert not any(verdict.microseconds for verdict in verdicts_on(gpu_at(0)).values())


@pytest.mark.gpu
def test_a_real_gpu_computes_in_the_hosts_memory(monkeypatch):
    monkeypatch.setattr("graphc.trial.room.LEFT_FREE", 1 << 60)
    plan, settings = cuda_plan("fashion", "bf16", True), settings_for("cuda", None)
    verdicts = Verdicts(gpu_at(0))
    verdicts.clear()
    subjects = {key: graph_of_one(node, {}) for node, key in keys_of(plan, {}, settings).items()}
    judge_kernels(subjects, settings, Attempts(verdicts, gpu_at(0), io.StringIO()))
    assert {verdicts[key].fault for key in subjects} == {""}


def test_another_version_of_a_library_is_tried_again(broken, monkeypatch):
    broken()
    trains_rightly([3])
    assert verdicts_on(gpu_at(0))
    broken()
    monkeypatch.setattr(nvidia.library("cudnn"), "cudnnGetVersion", lambda: 93000)
    assert not verdicts_on(gpu_at(0))


def test_a_deterministic_program_takes_the_first_engine_of_the_ranking(broken):
    broken()
    step, _ = trains_rightly(deterministic=True)
    chosen = [verdict.engines for key, verdict in verdicts_on(gpu_at(0)).items() if " " not in key and verdict.engines]
    assert {engine.number for engines in chosen for engine in engines} == {7, CUBLAS.number}
    assert_same(step.state_dict(), trains_rightly(deterministic=True)[0].state_dict())


@pytest.mark.gpu
@pytest.mark.trial
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("resnet50", "mobilenet_v2")])
def test_a_real_gpu_passes_and_its_cuda_graphs_change_no_bit(name):
    options = {
        "train": training(name),
        "precision": precisions_for(name)[0],
        "deterministic": name not in EMBEDDING,
    }
    with warnings.catch_warnings(action="error"):
        steps = [gc.compile(network(name), "cuda", kernels=kernels, **options) for kernels in ("auto", "generated")]
    assert kernels_of(steps[0]) == kernels_of(steps[1])
    feeds = feeds_for(steps[0], network(name))
    for _ in range(5):
        actual, expected = (step.run(feeds) for step in steps)
        assert_same(actual, expected) if options["deterministic"] else assert_close(actual, expected, 2e-2)


def test_the_doctor_tries_again_and_reports_what_fails(broken, monkeypatch, folder, capsys):
    monkeypatch.setattr("graphc.trial.checkup.cuda_problem", lambda index: None)
    monkeypatch.setattr("graphc.trial.checkup.EXAMPLES", [smooth_network])
    broken("graphs", "wrong")
    done = cli(capsys, "doctor", "--device", "cpu")
    assert done.status == 1 and re.search(r"GPU +stand-in, sm_90", done.out)
    assert "FAILED: in the trial on this GPU, a step as CUDA graphs" in (folder / "graphc-doctor.txt").read_text()
    broken()
    done = cli(capsys, "doctor", "--device", "cpu")
    assert done.status == 0 and re.search(r"remembered +in the trial", done.out)
    assert verdicts_on(gpu_at(0)).has_passed(CAPTURE)
