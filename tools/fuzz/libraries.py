"""Random programs as C libraries, which must give the bits of Python at each size and from run to run."""

import tempfile

import numpy as np

import graphc as gc
from graphc.driver.program import executor_of
from graphc.frontend.model import definition_of
from graphc.ir.dims import dim_names
from tools.fuzz.loaded_library import ERROR, Loaded
from tools.fuzz.oracle import never_refused
from tools.fuzz.programs import GRADIENTS, UPDATING, quantized
from tools.fuzz.random_programs import random_program


def fuzz_libraries():
    def case(rng):
        _, dims = random_program(rng, most=6, open_sizes=True)
        model, train = gc.load("net.dsl", dims | {"N": 4}), rng.choice([None, None, UPDATING, GRADIENTS])
        model = (not train and rng.random() < 0.5 and quantized(rng, model)) or model
        options, type = {"train": train, "precision": rng.choice(["f32", "f32", "bf16"])}, model.inputs["v0"]
        names = [name for name in dim_names(type.shape) if name not in definition_of(model).inference.bound]
        bounds = {name: model.dims[name] for name in names if rng.random() < 0.6}
        with tempfile.TemporaryDirectory(dir=".") as folder:  # the loader would take a known path for a known library
            gc.build(model, folder, bounds=bounds, **options)
            net = Loaded(folder, threads=rng.choice([1, 3]))
        program, outcome = gc.compile(model, "cpu", 1, **options), "not compared"
        for seed in range(3):
            sizes = {name: rng.randint(1, bound) for name, bound in bounds.items()}
            x = np.random.default_rng(seed).standard_normal(type.bind(model.dims | sizes).shape, np.float32)
            try:
                selection = executor_of(program).plans.select(sizes)
            except gc.GraphcError:
                assert net.run(*sizes.values(), x, *[None] * 99) == ERROR["BAD_SIZE"]
                continue
            if bool(selection.sizes) != bool(bounds) or not selection.plan.generated:
                continue  # Python has other kernels for the first sizes, for empty values, and if nothing fuses
            expected = program.run({"v0": x})
            np.testing.assert_equal(net.results(expected, *sizes.values(), x), expected)
            outcome = "agreed"
        return outcome

    return never_refused(case)
