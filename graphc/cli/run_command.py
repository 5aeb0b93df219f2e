"""`graphc run` runs a model or a compiled file on arrays from files."""

from __future__ import annotations

import reprlib
from pathlib import Path
from typing import Annotated

from typer import Option

from graphc.cli import flags, output
from graphc.cli.output import say, say_lines
from graphc.support.files import check_output


def run(
    source: flags.Source,
    inputs: flags.Inputs = None,
    out: Annotated[Path | None, Option("--output", "-o", help="Save the outputs by name, as .npz.")] = None,
    weights: flags.Weights = None,
    dim: flags.Dims = None,
    sets: flags.Sets = None,
    scale: flags.Scale = None,
    seed: flags.Seed = 0,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    tf32: flags.Tf32 = False,
    custom_ops: flags.CustomOps = None,
    kernels: flags.Kernels = "auto",
    precision: flags.Precision = "f32",
    use_ema: flags.UseEma = False,
    watch: Annotated[list[str] | None, Option(metavar="LAYER", help="Also give this layer's result.")] = None,
) -> None:
    """Run a model, or a file that compile wrote, on arrays from files.

    Example: graphc run net.onnx --input image=x.npy -o out.npz
    """
    files = flags.pairs(inputs, "--input")

    import numpy as np

    from graphc.backend.array_files import adapt, file_and_key, read_array_or_strings, write_arrays
    from graphc.driver.api import compile
    from graphc.driver.arguments import CompileArguments
    from graphc.driver.state.training_state import SCALE
    from graphc.driver.stored.checkpoints import notes_of
    from graphc.driver.stored.tuned_files import load_if_tuned
    from graphc.driver.tuned_program import open_tuned
    from graphc.runtime.sessions import quiet
    from graphc.training.scales import Scales

    quiet()
    if out:
        check_output(out, source, weights, *(file_and_key(path)[0] for path in files.values()), contents="arrays")
    arrays = {name: read_array_or_strings(path, name) for name, path in files.items()}
    if tuned := load_if_tuned(source, threads):
        flags.refuse_for_tuned(
            source,
            weights=weights,
            dim=dim,
            set=sets,
            watch=watch,
            use_ema=use_ema,
            kernels=kernels != "auto",
            precision=precision != "f32",
        )
        program = open_tuned(
            tuned, source, CompileArguments(device=device, threads=threads, tf32=tf32), custom_ops or ()
        )
    else:
        model = flags.load_model(source, weights, flags.sizes(dim), sets, seed, custom_ops, ema=use_ema)
        model = model.watching(*watch) if watch else model
        output.note_seeded(model)
        model = flags.sized_by_data(model, arrays)
        program = compile(model, device, threads, tf32=tf32, kernels=kernels, precision=precision)
    given = flags.scales(scale, arrays)
    scales = Scales(program.inputs, given, notes_of(weights) if weights else {})
    feeds = {name: adapt(name, x, program.inputs.get(name), scales.factor(name, x)) for name, x in arrays.items()}
    for name in scales.applied - given.keys():
        output.note(f"'{name}' is scaled by {scales.notes[SCALE][name]:g}, as it was in training")
    results = program.run(feeds)
    if out:
        write_arrays(out, results)
    say(f"ran on {program.device}")
    for name, array in results.items():
        if not isinstance(array, np.ndarray):  # a sequence or a map
            say(f"{name}: {reprlib.repr(array)}")
            continue
        say(f"{name}: {array.dtype}{list(array.shape)}")
        if not out:
            say_lines(np.array2string(array, precision=5, threshold=64, edgeitems=3, max_line_width=110))
    if out:
        say(f"wrote {out}")
