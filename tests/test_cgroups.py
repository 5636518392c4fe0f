import pytest

from jitcore.support import cgroups


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, []),
        ({"cpu.max": "150000 100000\n"}, [2]),
        ({"own": "0::/a/b\n", "a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, [1]),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
        (
            {
                "own": "4:cpu,cpuacct:/a\n",
                "cpu/a/cpu.cfs_quota_us": "300000\n",
                "cpu/a/cpu.cfs_period_us": "100000\n",
            },
            [3],
        ),
    ],
)
def test_cpu_limits(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroups.cpu_limits(tmp_path, tmp_path / "own")) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 700, "c/memory.max": 1}, [700]),
        ("0::/", {"memory.max": 900, "memory.high": 800}, [800, 900]),
        ("4:memory:/host/path\n1:cpu:/c", {"memory/memory.limit_in_bytes": 600}, [600]),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 500}, [500]),
        ("", {}, []),
    ],
)
def test_memory_limits(tmp_path, membership, files, expected):
    for name, content in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert sorted(cgroups.memory_limits(tmp_path, tmp_path / "cgroup")) == expected
