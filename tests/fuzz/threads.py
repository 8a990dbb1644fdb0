"""Calls, readers on other threads and injected failures, in a random order.

Every step adds 1 to each element of two variables, and to a row of a table. So a value is
consistent if it is constant, or for the table if each row is. Only steps that returned count.
"""

import copy
import pickle
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass

import jax
import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.raise_op import Assert
from tests.link.jax.helpers import compile_function, repeat_in_thread


READERS = (
    *("get_value", "borrow", "internal", "pickle", "deepcopy"),
    *("jax function", "host function", "pickle function", "copy function"),
)
STEPS = ("infallible", "checked", "speculative", "host")
FAILURES = ("index", "assertion", "debug_nans", "argument")
HOST = Mode(linker="py", optimizer="fast_compile")


@dataclass
class Scenario:
    size: int
    rows: int
    readers: list[str]
    #: For each writing thread, its steps and failures in order.
    writers: list[list[str]]
    has_handler: bool
    switch_interval: float


def generate_scenario(seed):
    rng = random.Random(seed)
    actions = rng.sample(STEPS, 2) * 4 + rng.sample(FAILURES, 2)
    return Scenario(
        size=rng.choice([1, 50, 40_000]),
        rows=rng.choice([4, 5000]),
        readers=rng.sample(READERS, rng.randint(1, 3)),
        writers=[rng.choices(actions, k=40) for _ in range(rng.randint(1, 2))],
        has_handler=rng.random() < 0.4 and hasattr(signal, "SIGUSR1"),
        switch_interval=rng.choice([1e-5, 1e-4, 5e-3]),
    )


class SharedState:
    def __init__(self, scenario):
        self.a, self.b = (
            pytensor.shared(np.zeros(scenario.size)),
            pytensor.shared(np.zeros(3)),
        )
        self.table = pytensor.shared(np.zeros((scenario.rows, 8)))
        a, b, table = self.state = self.a, self.b, self.table
        i, t = pt.lscalar("i"), pt.dscalar("t")
        ramp = pt.arange(200.0)
        outputs = {
            "infallible": (i, t),
            "checked": (
                t.astype("int64"),
                Assert("even")(pt.log(t + 1), pt.neq(t, 0.5)),
            ),
            "speculative": (i, pt.sort(ramp[ramp < 60 * t]).std()),
            "host": (i, t),
        }
        self.steps = {
            name: compile_function(
                [i, t],
                out,
                HOST if name == "host" else "JAX",
                updates={a: a + 1, b: b + 1, table: table[row].inc(1)},
            )
            for name, (row, out) in outputs.items()
            if name == "checked" or any(name in actions for actions in scenario.writers)
        }

    def run_action(self, action, row):
        """Run `action` on `row`, and return the number of committed steps: 0 or 1."""
        if action in self.steps:
            self.steps[action](row, float(row))
            return 1
        t, error = {
            "index": (1e6, IndexError),
            "assertion": (0.5, AssertionError),
            "debug_nans": (-2.0, FloatingPointError),
            "argument": ([1.0], TypeError),
        }[action]
        with jax.debug_nans(True) if action == "debug_nans" else nullcontext():
            with suppress(error):
                self.steps["checked"](row, t)
                raise RuntimeError(f"the failure {action!r} raised nothing")
        return 0

    def make_reader(self, name):
        """Return a function that reads the state, and whether that read is atomic."""
        state = self.state
        if name in ("jax function", "host function"):
            mode = "JAX" if name == "jax function" else HOST
            return compile_function([], [-(-x + 1) + 1 for x in state], mode), True
        step = self.steps["checked"]

        def copy_and_read(x):
            if x is state[0]:
                step.copy()
            return x.get_value()

        read = {
            "get_value": lambda x: x.get_value(),
            "borrow": lambda x: x.get_value(borrow=True).copy(),
            "internal": lambda x: x.get_value(return_internal_type=True),
            "pickle": lambda x: pickle.loads(pickle.dumps(x)).get_value(),
            "deepcopy": lambda x: copy.deepcopy(x).get_value(),
            "pickle function": lambda x: pickle.dumps(step) and x.get_value(),
            "copy function": copy_and_read,
        }[name]
        return lambda: [read(x) for x in state], False

    def make_checker(self, name):
        (read, is_atomic), last_counts = self.make_reader(name), [0, 0, 0]

        def check_snapshot():
            a, b, table = map(np.asarray, read())
            assert not (np.ptp(a) or np.ptp(b) or np.ptp(table, axis=1).any()), name
            counts = [a[0], b[0], table[:, 0].sum()]
            assert all(np.greater_equal(counts, last_counts)), (
                f"{name}: {last_counts}, then {counts}"
            )
            assert not is_atomic or len(set(counts)) == 1, f"{name}: {counts}"
            last_counts[:] = counts

        return check_snapshot


def run_scenario(scenario):
    """Raise if any reader sees a torn or a stale value, or an update is lost."""
    shared_state = SharedState(scenario)

    def run_writer(actions):
        step_count = 0
        for k, action in enumerate(actions):
            step_count += shared_state.run_action(action, k % 4)
            time.sleep(0)
        return step_count

    with ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(scenario.switch_interval)
        if scenario.has_handler:
            check_snapshot, handler_lock = (
                shared_state.make_checker("get_value"),
                threading.Lock(),
            )

            def handle_signal(*_):
                if handler_lock.acquire(blocking=False):
                    check_snapshot()
                    handler_lock.release()

            stack.callback(
                signal.signal,
                signal.SIGUSR1,
                signal.signal(signal.SIGUSR1, handle_signal),
            )
            stack.enter_context(
                repeat_in_thread(lambda: signal.raise_signal(signal.SIGUSR1), 2e-3)
            )
        # All are compiled first: upstream's rewrites edit the tags that a copy iterates over.
        for reader in [shared_state.make_checker(name) for name in scenario.readers]:
            stack.enter_context(repeat_in_thread(reader, 1e-3))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        others = [pool.submit(run_writer, actions) for actions in scenario.writers[1:]]
        step_count = run_writer(scenario.writers[0]) + sum(
            other.result() for other in others
        )
    a, b, table = (x.get_value() for x in shared_state.state)
    counts = [a[0], b[0], table[:, 0].sum()]
    assert counts == [step_count] * 3, f"{step_count} steps left {counts}"
