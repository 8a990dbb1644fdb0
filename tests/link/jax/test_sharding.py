"""Sharded shared variables, in subprocesses, since the device count is fixed at startup."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def check_training():
    """Take minibatch steps on a sharded table, and check that it is never gathered."""
    import jax
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    import pytensor
    import pytensor.link.jax.dispatch
    import pytensor.tensor as pt
    from tests.link.jax.helpers import compile_parts

    rng = np.random.default_rng(0)
    data, targets = rng.normal(size=(404, 6)), rng.integers(0, 3, 404)
    mesh = jax.make_mesh((4,), ("rows",))
    row_sharding = jax.NamedSharding(mesh, jax.P("rows"))

    def run_training(mode):
        table, labels = pytensor.shared(data), pytensor.shared(targets)
        w, i = pytensor.shared(np.zeros((6, 3))), pt.lscalar("i")
        if mode == "JAX":
            for variable, value in ((table, data), (labels, targets)):
                variable.set_value(
                    jax.make_array_from_callback(
                        value.shape, row_sharding, value.__getitem__
                    )
                )
        x, y = (v[i * 50 : (i + 1) * 50] for v in (table, labels))
        cost = -pt.special.log_softmax(x @ w, axis=1)[pt.arange(y.shape[0]), y].mean()
        updates = {w: w - pt.grad(cost, w), table: x.set(x / 2)}
        fn = pytensor.function([i], [cost, x[:, 0]], updates=updates, mode=mode)
        return fn, table, [[np.asarray(out) for out in fn(k % 9)] for k in range(12)]

    fn, table, actual = run_training("JAX")
    _, expected_table, expected = run_training("FAST_COMPILE")
    for step, expected_step in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.hstack(step), np.hstack(expected_step))
    final = table.get_value(return_internal_type=True)
    assert {shard.data.shape for shard in final.addressable_shards} == {(101, 6)}
    np.testing.assert_allclose(
        process_allgather(final, tiled=True), expected_table.get_value()
    )

    for batch in (0, 8):
        for part in compile_parts(fn, batch):
            assert "[101,6]" in part.as_text()
            assert "[404" not in part.as_text()


def run_workers(device_count, *argument_lists):
    environment = {
        **os.environ,
        "JAX_NUM_CPU_DEVICES": str(device_count),
        "JAX_PLATFORMS": "cpu",
    }
    workers = [
        subprocess.Popen(
            [sys.executable, "-P", Path(__file__), *arguments], env=environment
        )
        for arguments in argument_lists
    ]
    try:
        return [worker.wait(timeout=200) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


def test_sharded_training_on_four_devices():
    assert run_workers(4, []) == [0]


@pytest.mark.slow
def test_sharded_training_in_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    assert run_workers(2, [address, "0"], [address, "1"]) == [0, 0]


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))
    if sys.argv[1:]:
        import jax

        jax.distributed.initialize(
            sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
        )
    check_training()
