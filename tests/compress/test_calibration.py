import dataclasses

import numpy as np

from jitcore import Config
from jitcore.compress.calibration import gather_moments, load_moments
from jitcore.compress.planning import fit_plans
from jitcore.support.progress import no_progress
from tests.graphs import editor_of
from tests.search.models import perceptron, samples


def test_statistics_gathered_layer_by_layer_are_the_same(tmp_path):
    editor = editor_of(perceptron())
    plans = fit_plans(editor, Config(weights="int4"))
    given = editor, list(plans.values()), [samples(16)]
    (tmp_path / "parts").mkdir()
    whole = gather_moments(*given, tmp_path, no_progress)
    parts = gather_moments(*given, tmp_path / "parts", no_progress, max_bytes=1)
    assert len(plans) == 3
    for name in plans:
        (ours,), (theirs,) = load_moments(whole[name]), load_moments(parts[name])
        np.testing.assert_equal(dataclasses.asdict(ours), dataclasses.asdict(theirs))
