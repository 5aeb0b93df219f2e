"""The engines. Each imports what it needs and returns `build`, which returns a function that runs once.

A run takes its inputs from host arrays and returns a host array, so copies count for all alike.
"""

import os
import sys
from functools import partial

import numpy as np

RATES = {"sgd": 0.01, "momentum": 0.01, "adam": 1e-3}


def training(optimizer, class_axis=1, **options):
    import graphc as gc

    optimizers = {"sgd": gc.SGD, "momentum": partial(gc.SGD, momentum=0.9), "adam": gc.Adam}
    loss = gc.CrossEntropy(axis=class_axis)
    return gc.Train(loss, optimizers[optimizer](RATES[optimizer]), **options) if optimizer else None


def uses_tf32(case):
    return case["arithmetic"].get("tf32", False)


def graphc(case, feeds, device, threads, mode=None, returns_only_the_loss=False, **options):
    import graphc as gc
    import graphc.driver.api
    import graphc.frontend.language.program
    import graphc.frontend.onnx_import.reader
    from graphc.runtime.sessions import quiet

    quiet()
    if "source" not in case:
        import torch._dynamo  # torch.export imports it at its first use

        from tools import transformer_models

    def loaded():
        if "source" in case:
            return gc.load(case["source"], case["dims"], None if case["source"] == case["onnx"] else case["weights"])
        examples = tuple(torch.from_numpy(x) for name, x in feeds.items() if name != "label")
        return gc.from_torch(transformer_models.network(case["model"]), examples)

    def build():
        model = loaded()
        outputs = {"outputs": []} if returns_only_the_loss else {}
        train = training(case["optimizer"], -1 if case.get("is_transformer") else 1, **outputs)
        parallel = mode and getattr(gc, mode)()
        program = gc.compile(model, device, threads, train=train, parallel=parallel, **case["arithmetic"], **options)
        named = feeds if "source" in case else dict(zip(program.inputs, feeds.values(), strict=True))

        def run():
            return next(iter(program.run(named).values()))

        run.planned_bytes = program.report.total_bytes
        return run

    return build


def generating(*arguments):
    from tools.benchmarks import generation

    return generation.generating(*arguments)


def from_torch(case, feeds, device, threads):
    import torch
    import torch._dynamo  # torch.export imports it at its first use
    from safetensors.numpy import load_file

    import graphc as gc
    import graphc.driver.api
    import graphc.torch.module
    from tools import torch_models

    def build():
        net = torch_models.with_weights(getattr(torch_models, case["model"])(), load_file(case["weights"]))
        model = gc.from_torch(net, torch.from_numpy(feeds["image"]))
        program = gc.compile(model, device, threads, train=training(case["optimizer"]), **case["arithmetic"])

        def run():
            return program.run(dict(zip(program.inputs, feeds.values(), strict=True)))["loss"]

        run.planned_bytes = program.report.total_bytes
        return run

    return build


def baseline(case, feeds, device, threads):
    sys.modules["tools"].__path__ = list(sys.modules["tools"].__path__)  # the networks stay this checkout's
    sys.path.insert(0, case["baseline"])
    import graphc as gc

    assert gc.__file__.startswith(case["baseline"]), f"{case['baseline']} is no checkout of graphc"
    return graphc(case, feeds, device, threads)


def onnxruntime(case, feeds, device, threads, file=None):
    import onnxruntime as ort

    ort.set_default_logger_severity(3)

    def build():
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        if device == "cuda":
            ort.preload_dlls()
        provider = (
            ("CUDAExecutionProvider", {"use_tf32": int(uses_tf32(case))})
            if device == "cuda"
            else "CPUExecutionProvider"
        )
        session = ort.InferenceSession(case["files"][file] if file else case["onnx"], options, [provider])
        assert (session.get_providers()[0] == "CUDAExecutionProvider") == (device == "cuda")
        return lambda: session.run(None, feeds)[0]

    return build


def openvino(case, feeds, device, threads, precision=None):
    import openvino as ov

    def build():
        core = ov.Core()
        model = core.read_model(case["onnx"])
        model.reshape({name: x.shape for name, x in feeds.items()})
        hint = precision or case["arithmetic"].get("precision", "f32")
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY"}
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda: request.infer(feeds)[0]

    return build


def pytorch(case, feeds, device, threads, channels_last=False, backend=None, mode=None, checkpointed=False, ddp=False):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = case.get("inductor") or os.path.join(case["folder"], "inductor")  # or cold
    os.environ["TORCHINDUCTOR_FREEZING"] = str(int(not case["optimizer"]))
    import torch
    import torch._dynamo  # the optimizers import it at their first use
    from safetensors.numpy import load_file

    from tools import torch_models

    if case.get("is_transformer"):
        from tools import transformer_models
    if backend == "graphc":
        import graphc.torch.backend  # noqa: F401
    if ddp:
        from graphc.runtime.world import world

        rank, ranks = world().rank, world().size
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{case['folder']}/store", rank=rank, world_size=ranks)
        feeds = {name: np.split(x, ranks)[rank] for name, x in feeds.items()}

    def build():
        torch.set_num_threads(threads)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = uses_tf32(case)
        torch.backends.cudnn.benchmark = True
        layout = (
            torch.channels_last if channels_last and next(iter(feeds.values())).ndim == 4 else torch.contiguous_format
        )
        if case.get("is_transformer"):
            net = transformer_models.network(case["model"])
        else:
            net = torch_models.with_weights(getattr(torch_models, case["model"])(), load_file(case["weights"]))
            net.train(bool(case["optimizer"]))
        net = net.to(device, memory_format=layout)
        if checkpointed:
            torch_models.checkpoint_blocks(net)
        if ddp:
            net = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)

        def forward(*tensors):
            with torch.autocast(device, torch.bfloat16, enabled=case["arithmetic"].get("precision") == "bf16"):
                if not case["optimizer"]:
                    return net(*tensors).float()
                scores, label = net(*tensors[:-1]), tensors[-1]
                if case.get("is_transformer"):
                    scores, label = scores.flatten(0, -2), label.flatten()
                return torch.nn.functional.cross_entropy(scores, label)

        forward = torch.compile(forward, dynamic=False, backend=backend, mode=mode) if backend else forward

        def inputs():
            first, *others = (torch.from_numpy(x).to(device) for x in feeds.values())
            return first.contiguous(memory_format=layout), *others

        if not case["optimizer"]:
            return torch.no_grad()(lambda: forward(*inputs()).cpu().numpy())
        rate = RATES[case["optimizer"]]
        if case["optimizer"] == "adam":
            optimizer = torch.optim.Adam(net.parameters(), rate, fused=True)
        else:
            optimizer = torch.optim.SGD(net.parameters(), rate, 0.9 * (case["optimizer"] == "momentum"), fused=True)

        def step():
            loss = forward(*inputs())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return np.mean(world().exchange(loss.item())) if ddp else np.array(loss.item())

        def allocated_bytes():
            """The peak of one step, without what its allocator only holds or cuDNN's search took."""
            torch.cuda.reset_peak_memory_stats()
            step()
            return torch.cuda.max_memory_allocated()

        if not mode:  # a replayed CUDA graph allocates nothing, and its pool counts as the driver sees it
            step.allocated_bytes = allocated_bytes
        return step

    return build


def jax(case, feeds, device, threads):
    if device == "cpu" and hasattr(os, "sched_setaffinity"):  # it has no setting for threads, and takes every core
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ |= {
        "JAX_PLATFORMS": device,
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    from safetensors.numpy import load_file

    from tools import jax_models

    def build():
        model, optimizer = getattr(jax_models, case["model"]), case["optimizer"]
        state, step = jax_models.training_step(model, load_file(case["weights"]), optimizer, RATES[optimizer])

        def run():
            nonlocal state
            state, loss = step(state, feeds["image"], feeds["label"])
            return np.asarray(loss)

        return run

    return build


def on_quantized(engine, file, case, *arguments, **options):
    path = case["quantized"][file]
    return engine(case | {"source": path, "onnx": path}, *arguments, **options)


def in_precision(precision, engine, case, *arguments):
    return engine(case | {"arithmetic": {"precision": precision}}, *arguments)


def of_language_model(name, *arguments):
    from tools.benchmarks import language_model

    return getattr(language_model, name)(*arguments)


ENGINES = {
    "graphc-llama": partial(of_language_model, "graphc_engine"),
    "graphc-generator": partial(of_language_model, "generator_engine"),
    "llama.cpp": partial(of_language_model, "llama_cpp_engine"),
    "graphc": graphc,
    "graphc-f32": partial(in_precision, "f32", graphc),
    "graphc-int8": partial(on_quantized, graphc, "graphc"),
    "graphc-int8-bf16": partial(in_precision, "bf16", partial(on_quantized, graphc, "graphc")),
    "graphc-static": partial(on_quantized, graphc, "static"),
    "onnxruntime-static": partial(on_quantized, onnxruntime, "static"),
    "onnxruntime-dynamic": partial(on_quantized, onnxruntime, "dynamic"),
    "openvino-static": partial(on_quantized, openvino, "static"),
    "openvino-static-bf16": partial(on_quantized, openvino, "static", precision="bf16"),
    "graphc-stock": partial(graphc, kernels="stock"),
    "graphc-loss": partial(graphc, returns_only_the_loss=True),
    "graphc-text": partial(generating, True),
    "transformers": partial(generating, False),
    "baseline": baseline,
    "onnxruntime": onnxruntime,
    "onnxruntime:portable": partial(onnxruntime, file="onnxruntime:portable"),
    "onnxruntime:onnxslim": partial(onnxruntime, file="onnxruntime:onnxslim"),
    "openvino": openvino,
    "pytorch": pytorch,
    "pytorch-channels-last": partial(pytorch, channels_last=True),
    "torch.compile": partial(pytorch, channels_last=True, backend="inductor"),
    "torch.compile-graphs": partial(pytorch, channels_last=True, backend="inductor", mode="reduce-overhead"),
    "graphc-backend": partial(pytorch, backend="graphc"),
    "graphc-from-torch": from_torch,
    "pytorch-checkpointed": partial(pytorch, channels_last=True, checkpointed=True),
    "jax": jax,
    "graphc-data": partial(graphc, mode="DataParallel"),
    "graphc-auto": partial(graphc, mode="Auto"),
    "pytorch-ddp": partial(pytorch, channels_last=True, ddp=True),
}


def engine(name):
    """`graphc@512MiB` is graphc under that memory budget, and `graphc-data*2` runs on two ranks."""
    base, _, budget = name.partition("*")[0].partition("@")
    return partial(ENGINES[base], memory_budget=budget) if budget else ENGINES[base]
