"""Writes a workload's model in int8: once by graphc's quantizer, and in each way that onnxruntime's offers."""

import contextlib
import io
import logging
from pathlib import Path

import numpy as np

# Each peer reads each of onnxruntime's files, since which is faster depends on the model.
PEERS = ("onnxruntime-static", "openvino-static", "openvino-static-bf16")
TRANSFORMER_PEERS = (*PEERS, "onnxruntime-dynamic")


def quantize_with_onnxruntime(source, folder, batches, is_transformer):
    """Return the paths of the static QDQ file and of the dynamically quantized one."""
    import onnx
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    prepared, static, dynamic = (str(Path(folder) / f"{name}.onnx") for name in ("prepared", "static", "dynamic"))
    model = onnx.load(source)
    if model.opset_import[0].version < 13:  # which has a scale for each channel
        model = onnx.version_converter.convert_version(model, 13)
    onnx.save(model, static)  # in one file, since the next step loses external data
    quantization.quant_pre_process(static, prepared, skip_symbolic_shape=True)
    rest = iter(batches)
    reader = type("Reader", (), {"get_next": lambda self: next(rest, None)})()
    quantization.quantize_static(
        prepared,
        static,
        reader,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["Conv", "Gemm", "MatMul"] if is_transformer else None,  # all else would lose time
    )
    quantization.quantize_dynamic(prepared, dynamic, per_channel=is_transformer)
    return {"static": static, "dynamic": dynamic}


def with_int8_files(case):
    """Return the case with its quantized files. Both quantizers calibrate on the workload's feeds."""
    import graphc as gc

    feeds, ours = dict(np.load(case["feeds"])), str(Path(case["folder"]) / "graphc.onnx")
    with contextlib.redirect_stdout(io.StringIO()):
        gc.export(gc.quantize(gc.load(case["onnx"], case["dims"]), [feeds]), ours)
    theirs = quantize_with_onnxruntime(case["onnx"], case["folder"], [feeds], case.get("is_transformer"))
    return case | {"quantized": theirs | {"graphc": ours}}
