"""Lists the instructions by which tensor cores multiply each element type."""

from graphc.ir import DType, bf16, f16, f32
from graphc.targets.fusion.rendering import C_TYPES

FIRST_CAPABILITY = 80  # the oldest GPUs that have all of them
# The product of two tiles, and the conversion of two floats, which float32 never needs.
INSTRUCTIONS = {
    f16: ("m16n8k16.row.col.f32.f16.f16", "f16x2"),
    bf16: ("m16n8k16.row.col.f32.bf16.bf16", "bf16x2"),
    f32: ("m16n8k8.row.col.f32.tf32.tf32", "bf16x2"),
}


def instructions_for(dtype: DType) -> dict[str, str]:
    """Return the values with which tensor_cores.cu is filled in for this element type."""
    return {"element": C_TYPES[dtype], "instruction": INSTRUCTIONS[dtype][0], "pair": INSTRUCTIONS[dtype][1]}
