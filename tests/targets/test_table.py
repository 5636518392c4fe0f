"""The table of targets, held to the installed onnxruntime."""

import onnx

from jitcore.config import TARGETS
from jitcore.graph.operators import OLDEST_OPSET, schema
from jitcore.runtime import Runtime

CPU = TARGETS["cpu"]


def test_the_runtime_loads_the_newest_opset_of_every_target():
    assert Runtime().max_opset >= max(target.max_opset for target in TARGETS.values())


def test_the_kernels_that_end_are_those_of_the_table():
    runtime, ends = Runtime(), {}
    for op_type in {s.name for s in onnx.defs.get_all_schemas_with_history() if not s.domain}:
        for opset in range(OLDEST_OPSET + 1, CPU.max_opset + 1):
            ended = runtime.runs(op_type, opset - 1) and not runtime.runs(op_type, opset)
            # Raising an opset replaces the deprecated operators.
            if ended and not schema(op_type, opset).deprecated:
                ends[op_type] = opset
    if runtime.version.startswith("1.24."):
        assert ends.pop("LpNormalization") == 22
    assert ends == CPU.kernels_end


def test_every_fused_operator_runs_in_every_opset_that_has_it():
    fused = "Attention Gelu HardSwish LayerNormalization RMSNormalization RotaryEmbedding"
    for op_type in fused.split():
        for opset in range(OLDEST_OPSET, CPU.max_opset + 1):
            if schema(op_type, opset):
                assert CPU.runs_well(op_type, opset)
                assert Runtime().runs(op_type, opset), (op_type, opset)
