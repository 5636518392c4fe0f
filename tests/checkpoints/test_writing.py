"""Interrupted runs, and outputs that take the place of something."""

import itertools
from pathlib import Path

import pytest

import jitcore
from jitcore.checkpoints import tasks
from jitcore.io import folders
from tests.checkpoints.builders import compress, contents, llama, shard_name

IN, OUT = Path("in"), Path("out")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama(IN)


def interrupted_in_the_last_shard(output, **settings):
    def compress_shard(source, *rest, real=tasks.compress_shard):
        done = real(source, *rest)
        if source.path.name == shard_name(2):
            raise KeyboardInterrupt
        return done

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tasks, "compress_shard", compress_shard)
        compress(IN, output, **settings)


def cut_a_finished_shard():
    next((OUT / folders.WORK).glob("*.shard")).write_bytes(b"cut")


@pytest.mark.parametrize(
    ("meanwhile", "settings", "resumed"),
    [
        (lambda: None, {}, ["2 of 3"]),
        (cut_a_finished_shard, {}, ["1 of 3"]),
        (lambda: None, {"granularity": "tensor"}, []),
        (lambda: llama(IN, seed=1), {}, []),
        (
            lambda: (IN / "config.json").write_text('{"model_type":"llama","dtype":"bfloat16"}'),
            {},
            [],
        ),
    ],
)
def test_a_run_resumes_from_the_shards_that_are_still_right(meanwhile, settings, resumed):
    interrupted_in_the_last_shard(OUT)
    assert not contents(OUT, hidden=False)
    meanwhile()
    report, fresh = (compress(IN, output, **settings).report for output in (OUT, "fresh"))
    assert [note[:6] for note in report.notes] == resumed
    assert (contents(OUT), report.tensors) == (contents(Path("fresh")), fresh.tensors)


def test_an_earlier_output_stays_whole_and_then_leaves_nothing_stale():
    llama(Path("single"), sharded=False)
    compress("single", OUT)
    (OUT / "notes.txt").write_text("mine")
    before = contents(OUT, hidden=False)
    interrupted_in_the_last_shard(OUT)
    assert contents(OUT, hidden=False) == before
    compress(IN, OUT)
    assert contents(OUT) == contents(compress(IN, "fresh").model) | {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_files_of_others_are_not_replaced(name):
    OUT.mkdir()
    (OUT / name).write_text("mine")
    with pytest.raises(jitcore.JitcoreError, match="not from an earlier output"):
        compress(IN, OUT)
    assert contents(OUT) == {name: b"mine"}


def test_a_run_killed_at_any_move_loses_no_input_and_never_looks_complete():
    llama(fresh := Path("fresh"))
    before, after = contents(IN), contents(compress(fresh, fresh).model)
    assert contents(fresh, hidden=False) == contents(compress(IN, OUT).model, hidden=False)
    for fatal in itertools.count():
        llama(source := Path(f"in{fatal}"))
        moves = itertools.count()

        def replace(path, target, real=Path.replace, moves=moves, fatal=fatal, source=source):
            if source.absolute() in (path.parent, Path(target).parent) and next(moves) == fatal:
                patch.setattr(folders.OutputFolder, "roll_back", lambda self: None)
                raise KeyboardInterrupt
            return real(path, target)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, "replace", replace)
            try:
                compress(source, source)
                break
            except KeyboardInterrupt:
                pass
        assert not (source / "config.json").exists() or contents(source, hidden=False) == before
        compress(source, source)
        assert contents(source) == after
    unmoved = 2  # the tokenizer neither leaves nor arrives
    assert (fatal, contents(source)) == (len(before) + len(after) - unmoved, after)


def test_a_second_run_is_refused_while_the_first_writes():
    def start_another(*_):
        with pytest.raises(jitcore.JitcoreError, match="Another run"):
            compress(IN, OUT)

    compress(IN, OUT, progress=start_another)
    assert contents(OUT) == contents(compress(IN, "fresh").model)


def test_an_input_that_changes_during_the_run_is_an_error():
    with pytest.raises(jitcore.InvalidModel, match="changed"):
        compress(IN, OUT, progress=lambda *_: llama(IN, dtype="float16"))
    assert not OUT.exists()


def test_a_dangling_link_is_refused_before_any_shard_is_done(tmp_path):
    llama(tmp_path / "in")
    (tmp_path / "in" / "vocab.json").symlink_to("gone")
    steps = []
    with pytest.raises(jitcore.InvalidModel, match=r"vocab\.json' is a link to 'gone'"):
        compress(tmp_path / "in", tmp_path / "out", progress=lambda *step: steps.append(step))
    assert not steps
    assert not (tmp_path / "out").exists()
