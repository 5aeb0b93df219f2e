"""Checkpoints, weights and data files."""

import gzip
import io
import json
from pathlib import Path

import numpy as np

import graphc as gc
from graphc.driver.stored.checkpoints import RECORD
from tools.fuzz.mutations import mutate_bytes, mutate_json, mutate_text

DTYPES = ["F64", "F16", "BF16", "I64", "I32", "U32", "U64", "U8", "I8", "BOOL", "F8_E4M3", "F8_E8M0", "F4", "C64"]


def net(b):
    return gc.nn.linear(gc.nn.dropout(gc.nn.batch_norm(b.input("x", gc.f32["N", 4]))), 2)


def _with_header(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header, kind = json.loads(data[8:end]), rng.random()
    if kind < 0.6:
        record = json.loads(header["__metadata__"][RECORD])
        del record["progress_sha256"]  # so that the checks behind it are tried
        part = rng.choice([record, record["position"], record["position"]["tally"]])
        key = rng.choice(list(part))
        part[key] = mutate_json(rng, part[key])
        header["__metadata__"][RECORD] = json.dumps(record)
    elif kind < 0.8:
        entry = rng.choice(list(header.values())[1:])
        entry["dtype"] = rng.choice(DTYPES)
        entry["shape"][-1:] = [int(n * rng.choice([0.5, 1, 2, 4, 8])) for n in entry["shape"][-1:]]
    else:
        header = mutate_json(rng, header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def fuzz_checkpoint():
    rows = {"x": np.random.default_rng(0).standard_normal((8, 4), np.float32), "label": np.arange(8) % 2}
    step = gc.compile(gc.load(net, {"N": 4}), "cpu", 1, train=gc.Train(optimizer=gc.Adam()))
    gc.fit(step, rows, max_steps=1, checkpoint="seed", progress=False)
    np.savez_compressed("seed.npz", **step.state_dict())
    seed, archive = Path("seed").read_bytes(), Path("seed.npz").read_bytes()

    def case(rng):
        kind = rng.random()
        data = _with_header(rng, seed) if kind < 0.6 else mutate_bytes(rng, seed if kind < 0.85 else archive)
        Path("file").write_bytes(data)
        if rng.random() < 0.3:
            gc.load(net, weights="file").state_dict()
        else:
            gc.fit(step, rows, 2, checkpoint="file", resume=True, progress=False)

    return case


def fuzz_arrays():
    def saved(save, array):
        save(file := io.BytesIO(), array)
        return file.getvalue()

    step = gc.compile(gc.load(net, {"N": 4}), "cpu", 1, train=gc.Train())
    step.save_checkpoint("first")
    arrays = {8: np.arange(16, dtype="u1").reshape(4, 2, 2), 12: np.ones(4, ">i4"), 13: np.ones((4, 4), ">f4")}
    idx = [bytes([0, 0, code, x.ndim]) + np.array(x.shape, ">u4").tobytes() + x.tobytes() for code, x in arrays.items()]
    numpy = [saved(save, x) for save in (np.save, np.savez, np.savez_compressed) for x in arrays.values()]
    headers = [data[10:128].decode() for data in numpy[:3]] + ['"<f2" "|b1" "<c8" "|O" "<U1" "<M8[s]" "<f16" True']

    def case(rng):
        kind = rng.random()
        if kind < 0.5:
            data = mutate_bytes(rng, rng.choice(idx))
            data = gzip.compress(data) if kind < 0.15 else data
        elif kind < 0.65:
            data = mutate_bytes(rng, gzip.compress(rng.choice(idx), mtime=0))
        elif kind < 0.8:
            header = mutate_text(rng, rng.choice(headers[:3]).replace("'", '"'), headers).encode()[:60000]
            data = numpy[0][:8] + len(header).to_bytes(2, "little") + header + bytes(256)
        else:
            data = mutate_bytes(rng, rng.choice(numpy))
        Path("file").write_bytes(data)
        np.array(gc.read_array("file"))
        files = rng.choice([{"x": "file", "label": np.arange(4) % 2}, {"x": np.eye(4), "label": "file"}])
        step.load_checkpoint("first")  # an earlier case may have made the weights NaN
        gc.fit(step, files, progress=False)

    return case
