"""The engines. Each imports what it needs and returns `build`, which returns a function that runs once.

A run takes its inputs from host arrays and returns a host array, so copies count for all alike.
"""

import numpy as np

RATE = 0.01


def graphc(case, feeds, device, threads, cuda_graph=False):
    import graphc as gc
    import graphc.driver.api
    import graphc.frontend.language.program
    import graphc.frontend.onnx_import.reader
    from graphc.runtime.sessions import quiet

    quiet()

    def build():
        optimizers = {"sgd": gc.SGD(RATE), "momentum": gc.SGD(RATE, momentum=0.9), "adam": gc.Adam(1e-3)}
        train = gc.Train(optimizer=optimizers[case["optimizer"]]) if case["optimizer"] else None
        model = gc.load(case["source"], case["dims"], case["weights"])
        program = gc.compile(model, device, threads, train=train, cuda_graph=cuda_graph)
        return lambda: next(iter(program.run(feeds).values()))

    return build


def onnxruntime(case, feeds, device, threads):
    import onnxruntime as ort

    ort.set_default_logger_severity(3)

    def build():
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        if device == "cuda":
            ort.preload_dlls()
        provider = ("CUDAExecutionProvider", {"use_tf32": 0}) if device == "cuda" else "CPUExecutionProvider"
        session = ort.InferenceSession(case["onnx"], options, [provider])
        assert (session.get_providers()[0] == "CUDAExecutionProvider") == (device == "cuda")
        return lambda: session.run(None, feeds)[0]

    return build


def pytorch(case, feeds, device, threads, channels_last=False):
    import torch
    import torch._dynamo  # the optimizers import it at their first use
    from safetensors.numpy import load_file

    from tools import torch_models

    def build():
        torch.set_num_threads(threads)
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
        layout = torch.channels_last if channels_last and feeds["image"].ndim == 4 else torch.contiguous_format
        net = torch_models.with_weights(getattr(torch_models, case["model"])(), load_file(case["weights"]))
        net = net.to(device, memory_format=layout)
        if case["optimizer"] == "adam":
            optimizer = torch.optim.Adam(net.parameters(), 1e-3, fused=True)
        else:
            optimizer = torch.optim.SGD(net.parameters(), RATE, 0.9 * (case["optimizer"] == "momentum"))

        def step():
            image, label = (torch.from_numpy(feeds[name]).to(device) for name in ("image", "label"))
            loss = torch.nn.functional.cross_entropy(net(image.contiguous(memory_format=layout)), label)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return np.array(loss.item())

        return step

    return build


ENGINES = {
    "graphc": graphc,
    "graphc-replay": lambda *arguments: graphc(*arguments, cuda_graph=True),
    "onnxruntime": onnxruntime,
    "pytorch": pytorch,
    "pytorch-channels-last": lambda *arguments: pytorch(*arguments, channels_last=True),
}
