"""A container's memory is its limit, and not the host's."""

import jax
import pytest

from axonal.core.hardware import memory


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/pod/job", "pod/memory.max"), ("4:memory:/hidden", "memory/memory.limit_in_bytes")],
)
def test_the_limit_of_a_control_group_counts(tmp_path, monkeypatch, group, file):
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    cpu = jax.devices("cpu")[0]
    host, limit = memory.capacity(cpu), tmp_path / "sys/fs/cgroup" / file
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"2:cpu:/\n{group}\n")
    limit.parent.mkdir(parents=True)
    for text, expected in (("max", host), (2**62, host), (2**20, 2**20)):
        limit.write_text(f"{text}\n")
        assert memory.capacity(cpu) == expected
