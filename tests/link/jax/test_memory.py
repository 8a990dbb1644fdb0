"""The memory limit of a program, and back ends that do not report memory."""

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.link.jax.runtime import memory, tracing
from tests.link.jax.helpers import count_allocated_bytes, get_program
from tests.reference import assert_same, compile_function, scan


resource = pytest.importorskip("resource")


def get_cpu_limit():
    return memory.get_memory_limit(jax.devices("cpu")[0])


@pytest.mark.parametrize(
    "membership, files",
    [
        ("0::/", {"memory.max": "4096\n"}),
        ("0::/a/b", {"a/b/memory.max": "max\n", "a/memory.max": "4096\n"}),
        ("0::/a", {"a/memory.max": "4096\n", "memory.max": "8192\n"}),
        ("5:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "4096\n"}),
    ],
)
def test_memory_limit_follows_cgroup(membership, files, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert get_cpu_limit() == 4096
    (tmp_path / "membership").unlink()
    assert get_cpu_limit() > 1 << 20


@pytest.mark.parametrize("limited_type", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_resource_limit_rejects_large_program(limited_type, monkeypatch):
    unlimited = resource.RLIM_INFINITY
    get_limit = lambda limit_type: (
        1 << 20 if limit_type == limited_type else unlimited,
        unlimited,
    )
    monkeypatch.setattr(resource, "getrlimit", get_limit)
    x = pt.dvector("x")
    with pytest.raises(MemoryError):
        compile_function([x], pt.outer(x, x))(np.ones(1000))


def test_missing_memory_analysis_disables_donation(monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", lambda self: None)
    monkeypatch.setattr(tracing, "get_memory_limit", lambda device: 1 << 20)
    weights = pytensor.shared(np.zeros(1 << 21))
    fn = compile_function([], [], updates={weights: pt.exp(weights) + 1})
    fn()
    assert weights.get_value()[-1] == 2
    # An allocation of unknown size may fail, so the old value is not donated.
    assert not get_program(fn).executable.donated


@pytest.mark.parametrize("is_nest", [False, True])
def test_plan_that_does_not_fit_falls_back(is_nest, monkeypatch):
    rates, counter = pt.dvector("rates"), pt.arange(200)
    step = lambda k, x, rate: rate * x * (1 - x)
    compute_trace = lambda rate: scan(step, counter, pt.ones(()) / 3, rate)
    reduce = pt.max if is_nest else lambda trace: pt.sort(trace)[-1]
    output = scan(lambda rate: reduce(compute_trace(rate)), rates)
    value, limit = np.linspace(2.5, 2.9, 2000), 1 << 20
    unlimited = compile_function([rates], output)
    assert count_allocated_bytes(unlimited, value) > limit
    monkeypatch.setattr(tracing, "get_memory_limit", lambda device: limit)
    assert_same(compile_function([rates], output)(value), unlimited(value))
