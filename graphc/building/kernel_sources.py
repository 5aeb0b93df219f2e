"""Assembles the C files that hold one plan's kernels, for one set of instructions."""

from __future__ import annotations

import typing

from graphc.building.c_text import Code, from_template
from graphc.building.interface import ERRORS
from graphc.building.weights_file import KEY_STEP
from graphc.ir.hardware import Instructions
from graphc.plan import Plan
from graphc.targets.cpu import sources
from graphc.targets.cpu.cpus import UNPROVEN
from graphc.targets.cpu.microkernels import MICROKERNELS
from graphc.targets.cpu.template import template_text

INSTRUCTIONS: tuple[Instructions, ...] = typing.get_args(Instructions)
# What `instruction_flags` says to the compiler, in the words of its pragmas. A microkernel names its own instructions.
_NEHALEM = "sse3,ssse3,sse4.1,sse4.2,popcnt"
_HASWELL = f"arch=haswell,{_NEHALEM},avx,avx2,fma,f16c,bmi,bmi2,movbe"
X86_FEATURES = {4: f"arch=nehalem,{_NEHALEM}", 8: _HASWELL, 16: f"{_HASWELL},avx512f,avx512dq,avx512vl,avx512bw"}
# The macros that the templates ask for. gcc's pragma defines them, and clang's does not.
MACROS: dict[Instructions, str] = {"avx2": "__AVX2__", "avx512": "__AVX512F__", "avx512_bf16": "__AVX512BF16__"}
END_OF_TARGET = "\n#if defined(__clang__) && defined(__x86_64__)\n#pragma clang attribute pop\n#endif\n"


def shared_declarations(name: str) -> str:
    """Return the C declarations of the thread team and of the types and errors of the library `name`.

    Two of the library's files start with them: the one that runs the plans, and the one that calls the operating system
    for threads, files and memory. A file of kernels declares the team itself.
    """
    return template_text("team.h") + _library_declarations(name)


def _library_declarations(name: str) -> str:
    return from_template("library.h", name=name, error_numbers=", ".join(ERRORS))


class KernelSet:
    """Holds the distinct kernels of one plan. An opening library takes the first set that its CPU can run.

    A microkernel that has run on no real hardware comes with a *proof*: a function that checks it against plain
    arithmetic when the library opens. If that check fails, the library goes on to the next set.
    """

    def __init__(self, name: str, plan: Plan) -> None:
        self.plan, self.hardware, self._name = plan, plan.target.hardware, name
        self._instructions = [each for each in INSTRUCTIONS if each in self.hardware.instructions]
        self.label = "_".join(self._instructions[-1:]) or "plain"
        self.symbol = f"{name}_kernels_{self.label}"
        distinct = dict.fromkeys(kernel.source for kernel in plan.generated.values())
        self.numbers = {source: number for number, source in enumerate(distinct)}
        rows = (row for row in MICROKERNELS.values() if row.needs in UNPROVEN and row.runs_on(self.hardware))
        self.proofs = {f"{self.symbol}_proof_of_{row.name}": row for row in rows}

    def instruction_bits(self) -> Code:
        return Code(" | ".join(each.upper() for each in self._instructions) or "0")

    def complaint(self) -> str:
        """Return the error for a CPU on which these kernels cannot run."""
        needed = ", ".join(each.upper() for each in self._instructions) or "SSE 4.2"
        other_cause = ", or fails their check" * bool(self.proofs)
        return f"this CPU lacks instructions that the library needs{other_cause}: {needed}"

    def declarations(self) -> str:
        proofs = "".join(f"HIDDEN CountMistakes {symbol};\n" for symbol in self.proofs)
        return f"HIDDEN extern const Kernels {self.symbol};\n{proofs}"

    def files(self) -> dict[str, str]:
        """Return the text of each C file, by its name."""
        kernels = "".join(source.replace("KERNEL", f"kernel{number}") for source, number in self.numbers.items())
        functions = ", ".join(f"(void (*)(void))kernel{number}" for number in self.numbers.values()) or "0"
        body = [
            "".join(f"static void kernel{number}(const Call *call);\n" for number in self.numbers.values()),
            sources.runtime(self.hardware),
            kernels,
            _library_declarations(self._name),
            from_template("kernels.c", key_step=f"{KEY_STEP:#x}", functions=functions, symbol=self.symbol),
        ]
        files = {f"{self._name}.{self.label}.c": self._for_the_cpu("".join(body))}
        for symbol, row in self.proofs.items():
            proof = sources.check(row).replace("KERNEL", symbol)
            files[f"{self._name}.{self.label}.{row.name}.c"] = self._for_the_cpu(proof)
        return files

    def _for_the_cpu(self, body: str) -> str:
        """Put the kernels' headers before C code, and the pragmas that select this set's instructions around both.

        So the sources compile with no flags for the CPU.
        """
        hardware = self.hardware
        macros = (MACROS[each] for each in self._instructions if each in MACROS)
        target = from_template(
            "target.h",
            architecture=hardware.architecture,
            width=hardware.vector_floats,
            features=X86_FEATURES[hardware.vector_floats] + ",avx512bf16" * ("avx512_bf16" in hardware.instructions),
            has_extensions=int(len(self._instructions) > 1),
            macros="".join(f"#define {macro} 1\n" for macro in macros),
        )
        return target + sources.headers(hardware) + body + END_OF_TARGET
