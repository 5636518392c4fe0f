import pytest

from tests.graphs import ops, rewrite
from tests.traps.kit import bn, build, rand


@pytest.mark.parametrize("conv", ["Conv<group = 2>(x, w, b)", "Conv<group = 2>(x, w)"])
def test_batch_norm_into_conv(conv):
    model = build(
        f"""(float[N,4,5,5] x) => (float[N,6,3,3] y) {{
        a = {conv}
        y = BatchNormalization<epsilon = 0.1>(a, s, o, m, v)
    }}""",
        w=rand(6, 2, 3, 3),
        b=rand(6),
        **bn(6),
    )
    result = rewrite(model, x=[(2, 4, 5, 5)])
    assert ops(result.model) == ["Conv"]
    assert (result.report.operations_removed, result.report.operations_modified) == (1, 1)
    assert result.model.graph.node[0].name == "Conv_0"
    assert result.model.graph.node[0].input[1] == "w"
