import pytest

from tests.graphs import ops, rewrite
from tests.traps.kit import build


@pytest.mark.parametrize(
    ("second", "left"),
    [("<perm = [2, 0, 1]>", []), ("<perm = [1, 2, 0]>", ["Transpose"]), ("", ["Transpose"])],
)
def test_transpose_pair(second, left):
    model = build(f"""(float[2,3,4] x) => (float[?,?,?] y) {{
        a = Transpose<perm = [1, 2, 0]>(x)
        b = Transpose{second}(a)
        y = Softmax(b)
    }}""")
    assert ops(rewrite(model, x=[(2, 3, 4)]).model) == [*left, "Softmax"]
