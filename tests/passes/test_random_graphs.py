import os

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jitcore
from tests.graphs import assert_same, run
from tests.passes.random_graphs import graphs
from tests.passes.rules.cases import graph


@settings(max_examples=int(os.environ.get("JITCORE_TEST_GRAPHS", "300")))
@given(graphs(), st.sampled_from([2, 3]))
def test_a_random_graph_keeps_its_answers_and_settles(source, level):
    try:
        model, runs = graph(*source)
        runs[1]["flag"] = np.asarray(~runs[0]["flag"])
        largest = max(np.abs(output).max() for feed in runs for output in run(model, feed))
    except Exception as error:
        # onnxruntime drops some redundant Casts of the original although a branch reads them.
        assume("Missing Input" not in str(error))
        raise
    config = jitcore.Config(level=level)
    result = jitcore.optimize(model, config=config, verify=False)
    assert not result.report.rules_left_out
    assert_same(model, result.model, runs, rtol=1e-3, atol=1e-4 * max(largest, 1))
    again = jitcore.optimize(result.model, config=config, verify=False).report
    assert again.nodes_after == again.nodes_before
