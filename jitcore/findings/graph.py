"""What stands in the way of work on a graph. Each is a clause, for another finding or an error."""

from jitcore.findings import Code


class OpsetObstacle(Code):
    """Why a model cannot be raised to an opset."""

    TOO_OLD = "its opset {opset} is older than {oldest}"
    LARGE_FUNCTIONS = "its functions are too large to inline"
    REDEFINED = "{op_type} means something else in opset {opset}"
    WITHDRAWN = "{op_type} was withdrawn in opset {opset}"
    NO_KERNEL = "onnxruntime has no {op_type} in opset {opset}"


class RuleFailure(Code):
    """What a rewrite rule did that stopped the engine."""

    RAISED = "raised {error}"
    LOOPS = "never settles"


class Footprint(Code):
    TOO_LARGE = "onnxruntime would need about {needed_mb:,.0f} MB, and {left_mb:,.0f} MB are left"
