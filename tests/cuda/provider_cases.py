"""What test_provider.py runs. The stand-ins compute all but the provider's own kernels."""

import ctypes
import threading
import weakref

import numpy as np
import pytest

import graphc as gc
from graphc.driver.compiling.proving import keys_of
from graphc.driver.compiling.stock_forms import graph_of_one
from graphc.ir import Samples
from graphc.ops.opaque import Island
from graphc.runtime import devices
from graphc.runtime.cuda import gpu as gpus
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.calls import Handles
from graphc.runtime.cuda.cudnn_operations import problem_of
from graphc.runtime.cuda.device import Cuda
from graphc.runtime.cuda.engines import _as_product
from graphc.runtime.cuda.gpu import kernel_name
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.machine import Machine
from graphc.runtime.settings import Settings
from graphc.targets.cuda.library_ops import LibraryOp
from graphc.trial.bench import Bench
from tests.cuda import stand_ins
from tests.cuda.networks import ALL, NAMES, cuda_plan, feeds_for, network, precisions_for, training
from tests.cuda.provider import Gpu
from tests.helpers import EXAMPLES, assert_close, assert_same, cli, graph_of, normal, plan_of
from tests.ops.test_every_op import PLAIN

TRAIN = gc.Train(gc.MSE(), gc.Adam(0.01))  # with class numbers, a step would have stock kernels
CUDA_PROBLEM = devices.cuda_problem.__wrapped__


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield Gpu(patch, tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def only_launches(gpu, monkeypatch):
    """No kernel is compiled, and none computes."""
    monkeypatch.setattr(gpu, "computes", False)
    monkeypatch.setattr(nvidia, "cached_cubin", lambda source, capability: b"libc.so.6")
    gpus.gpu_at.cache_clear()
    yield
    gpus.gpu_at.cache_clear()


def net(b):
    x = gc.nn.batch_norm(gc.nn.conv2d(b.input("x", gc.f32["N", 3, 6, 6]), 8, 3, pad=1))
    return gc.nn.linear(gc.nn.flatten(gc.nn.max_pool(gc.nn.relu(x), 2)), 4)


def batch(rows=5, seed=0):
    return {"x": normal(rows, 3, 6, 6, seed=seed), "label": normal(rows, 4, seed=seed + 100)}


def step_on(device, **options):
    return gc.compile(gc.load(net, {"N": 5}), device, train=TRAIN, kernels="generated", **options)


def launches_of(plan):
    names = []
    for node, kernel in plan.generated.items():
        if isinstance(node.op, LibraryOp):
            problem = problem_of(node, {}, {})
            names.append((_as_product(problem) or problem).op.name)
        names += [kernel_name(kernel) + ending for ending, _ in kernel.launches]
    return names


def captures(events):
    """The events of each CUDA graph. graphc's launches must be on the stream that is being captured."""
    begins, ends = (
        [i for i, (event, _, _) in enumerate(events) if event == f"{at} capture"] for at in ("begin", "end")
    )
    for begin, end in zip(begins, ends, strict=True):
        assert {stream for event, stream, _ in events[begin:end] if event.startswith(("kernel_", "cu"))} <= {
            events[begin][1]
        }
    return [[event for event, _, _ in events[begin:end]] for begin, end in zip(begins, ends, strict=True)]


def copied(events, kind):
    return sum(size for event, _, size in events if event == kind)


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", NAMES)
def test_every_node_is_on_cuda_and_is_captured_in_the_planned_order(gpu, name, trains, only_launches):
    """Opening a session refuses a node that is placed anywhere else."""
    for precision in precisions_for(name):
        train = training(name) if trains else None
        program = gc.compile(
            network(name), "cuda", train=train, kernels="generated", precision=precision, cuda_graph=True
        )
        feeds, plan = feeds_for(program, network(name)), program._executor.plans.plan()
        _, events = gpu.during(program.run, feeds)
        graphs = captures(events)  # one for each segment
        captured = [event for graph in graphs for event in graph]
        assert [event for event in captured if event.startswith(("kernel_", "cu"))] == launches_of(plan)
        assert not {"host to device", "device to host", "wait"} & set(captured)

        results, events = gpu.during(program.run, feeds)
        assert [event for event, _, _ in events if "host" not in event and event != "wait"] == ["replay"] * len(graphs)
        assert copied(events, "host to device") == sum(x.nbytes for x in feeds.values()) + 4 * trains  # the rate
        assert copied(events, "device to host") == sum(x.nbytes for x in results.values())


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("generated", [False, True], ids=["stock", "generated"])
def test_the_provider_loads_and_launches_the_examples_of_every_op(gpu, generated, cuda_graph, only_launches):
    failures = []
    for op, *arrays in (example for cls in PLAIN for example in cls.examples(Samples())):
        graph, feeds = graph_of(op, arrays)
        plan = plan_of(graph, "cuda", ["simplify", "fold-constants"], generated)
        try:
            _, events = gpu.during(Machine(Settings(Cuda(), cuda_graph=cuda_graph)).run, plan, feeds)
            assert bool(captures(events)) == (cuda_graph and bool(plan.kernels) and not plan.graph.has(Island))
        except gc.GraphcError as error:
            failures.append(f"{op.name}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("name", NAMES if ALL else ["unet", "llama"])
def test_the_trial_keeps_each_stock_form_and_comparison_on_cuda_and_frees_its_memory(gpu, name, only_launches):
    plan, settings = cuda_plan(name, "bf16", True), Settings(Cuda())
    handles = Handles(settings, Stream(gpus.gpu_at(0)))
    for node in {key: node for node, key in keys_of(plan, {}, settings).items()}.values():
        bench = Bench(graph_of_one(node, {}), handles)
        bench.fault([])
        blocks = [weakref.ref(slots[0].block) for slots in (bench._results, bench._expected)]
        del bench
        assert not any(block() for block in blocks)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_step_is_one_update_at_every_size_and_from_any_thread(gpu, cuda_graph):
    step, expected = step_on("cuda", cuda_graph=cuda_graph), step_on("cpu")
    for seed, rows in enumerate([5, 5, 3, 5, 9, 5]):
        results = {}
        thread = threading.Thread(target=lambda: results.update(step.run(batch(rows, seed))))  # noqa: B023
        thread.start(), thread.join()
        assert_close(results, expected.run(batch(rows, seed)), 1e-4)
    assert_close(step.evaluate(batch()), expected.evaluate(batch()), 1e-4)


class OnTheGpu:
    """An array that DLPack says is on the first GPU."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        capsule, pointer = self.array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        stand_ins.at(pointer(capsule, b"dltensor") + 8, ctypes.c_int).value = 2  # the device's type follows the address
        return capsule


def test_feeds_on_the_gpu_stay_there(gpu):
    step, expected = step_on("cuda"), step_on("cpu")
    for rows in 5, 2:
        results, events = gpu.during(step.run, {name: OnTheGpu(x) for name, x in batch(rows).items()})
        assert_close(results, expected.run(batch(rows)), 1e-4)
    results, events = gpu.during(step.run, {name: OnTheGpu(x) for name, x in batch(2).items()})
    assert copied(events, "host to device") == 4 and copied(events, "device to host") == sum(
        x.nbytes for x in results.values()
    )
    # DLPack orders each feed before the default stream, whose handle is 1. All else is on the program's own stream.
    names = [event for event, _, _ in events]
    assert [names[i - 1] for i, name in enumerate(names) if name == "device to device"][:2] == ["wait for 1"] * 2
    assert {stream for _, stream, _ in events} == {step._executor.machine.queue.stream.handle}
    assert names.count("wait") == 1 and names[-1] == "wait"
    wide = {name: OnTheGpu(x.astype(float)) for name, x in batch().items()}
    assert_same(step.evaluate(wide), step.evaluate(batch()))
    with pytest.raises(gc.GraphcError, match=r"'x' has shape \[5, 6, 6\]"):
        step.run(batch() | {"x": OnTheGpu(normal(5, 6, 6))})


def test_labels_on_the_gpu_are_checked_there(gpu, monkeypatch):
    step, labels = (
        gc.compile(gc.load(net, {"N": 500}), "cuda", train=gc.Train(), kernels="generated"),
        np.arange(500) % 4,
    )
    feeds = {"x": normal(500, 3, 6, 6), "label": OnTheGpu(labels)}
    monkeypatch.setattr(gpu, "computes", False)
    step.run(feeds)
    results, events = gpu.during(step.run, feeds)
    assert copied(events, "device to host") == 4 + sum(x.nbytes for x in results.values())
    labels[7] = 4
    monkeypatch.setattr("graphc.driver.feeds.holds_a_bad_index", lambda *_: True)  # its kernels are the provider's
    with pytest.raises(gc.GraphcError, match="'label' holds 4 at"):
        step.run(feeds)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_fit_copies_the_next_batch_while_this_one_runs(gpu, cuda_graph, monkeypatch):
    step, expected, data = step_on("cuda", cuda_graph=cuda_graph), step_on("cpu"), batch(23)
    assert_close(*([x["loss"] for x in gc.fit(each, data, 2, 5, progress=False)] for each in (step, expected)), 1e-4)
    hear, arrived, overlaps = gpu.on_event, threading.Event(), []

    def wait_for_the_copy(event, size):
        if event == "host to device" and size == data["x"][:5].nbytes:
            arrived.set()
        elif event == "device to device" and size == data["x"][:5].nbytes:
            arrived.clear()
        elif event in ("replay", "cudnn_backward_filter") and not overlaps:
            overlaps.append(arrived.wait(20))
        hear(event, size)

    monkeypatch.setattr(gpu, "on_event", wait_for_the_copy)
    gc.fit(step, batch(10), 1, 5, progress=False)
    assert overlaps == [True]


def test_a_loader_may_fill_the_same_arrays_again(gpu):
    class Loader(list):
        def __iter__(self):
            x = np.zeros((2, 3), "f")
            for index in range(3):
                x[:] = np.eye(3)[index]
                yield {"x": x, "label": x}

    model = gc.load(lambda b: b.input("x", gc.f32["N", 3]) * b.param("w", gc.f32[3], 1.0))
    step = gc.compile(model, "cuda", train=gc.Train(gc.CrossEntropy(dense=True), gc.SGD(0)), kernels="generated")
    assert gc.fit(step, Loader(range(3)), progress=False)[0]["accuracy"] == 1


def test_a_bad_batch_that_was_read_ahead_waits_for_its_turn(gpu, tmp_path):
    step = step_on("cuda")
    with pytest.raises(gc.GraphcError, match="a batch is a mapping"):
        gc.fit(step, [batch(), batch(), "no batch"], checkpoint=tmp_path / "w.safetensors", progress=False)
    other = step_on("cpu")
    other.load_checkpoint(tmp_path / "w.safetensors")
    assert step.steps == other.steps == 2


def test_a_tuned_file_runs_on_cuda_and_on_the_cpu(gpu, tmp_path, monkeypatch):
    step = step_on("cuda", precision="bf16")
    step.save(tmp_path / "step.onnx")
    expected = step.run(batch())
    with monkeypatch.context() as patch, pytest.raises(gc.GraphcError, match="bf16 needs sm_80"):
        patch.setattr(gpus.gpu_at(0), "capability", 75)
        gc.open(tmp_path / "step.onnx", "cuda")
    assert_same(gc.open(tmp_path / "step.onnx", "cuda").run(batch()), expected)
    assert_close(gc.open(tmp_path / "step.onnx", "cpu").run(batch()), expected, 2e-2)


def test_tf32_is_an_explicit_choice(gpu):
    for options, compute_type in ({}, 68), ({"tf32": True}, 77), ({"tf32": True, "precision": "bf16"}, 68):
        step_on("cuda", **options).run(batch())
        assert nvidia.library("cublas").compute_type == compute_type


def test_a_failed_launch_names_its_call_and_layer(gpu, monkeypatch):
    step = step_on("cuda")
    monkeypatch.setattr(gpu.driver, "submit", lambda name, *_: 719 * name.startswith("kernel_"))
    with pytest.raises(gc.GraphcError, match=r"cuLaunchKernel for .* gave the status 719"):
        step.run(batch())


def test_what_the_gpu_cannot_do_is_refused_before_anything_runs(gpu, monkeypatch):
    monkeypatch.setattr(gpus.gpu_at(0), "capability", 75)
    monkeypatch.setattr(gpu.driver, "free", 1 << 20)
    gpu.events = []
    with pytest.raises(gc.GraphcError, match="sm_75, and bf16 needs sm_80"):
        step_on("cuda", precision="bf16")
    with pytest.raises(gc.GraphcError, match=r"the plan needs .* only 1(\.0+)? MiB is available on cuda"):
        step_on("cuda")
    with pytest.raises(gc.GraphcError, match=r"scatter_add .* no deterministic kernel"):
        gc.compile(network("gpt"), "cuda", train=training("gpt"), kernels="generated", deterministic=True)
    assert not gpu.events


def test_an_old_driver_or_cudnn_gets_one_line(gpu, monkeypatch):
    monkeypatch.setattr(nvidia.library("cudnn"), "cudnnGetVersion", lambda: 8907)
    with pytest.raises(gc.GraphcError, match=r"^this is cuDNN 8907, and graphc needs 9 or later; install [^\n]*$"):
        step_on("cuda")
    with pytest.warns(UserWarning, match="stock kernels, which are slower: this is cuDNN 8907"):
        assert not gc.compile(gc.load(net), "cuda")._executor.plans.plan().generated
    monkeypatch.setattr(gpu.driver, "version", 12040)
    monkeypatch.setattr(devices, "cuda_problem", CUDA_PROBLEM)
    with pytest.raises(gc.GraphcError, match=r"^cannot run on cuda: the NVIDIA driver runs CUDA 12[^\n]*newer driver$"):
        step_on("cuda")


def test_the_profile_lists_each_kernel(gpu, capsys):
    words = ["profile", EXAMPLES / "mlp.dsl", "--dim", "N=4", "--train", "--device", "cuda", "--kernels", "generated"]
    assert "cublas_product" in cli(capsys, *words, "--runs", 1).out
    assert "ENTRY KERNEL(" in cli(capsys, *words, "--show-kernel", 4).out + cli(capsys, *words, "--show-kernel", 2).out
