import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import jax
from jax._src import monitoring

from pytensor.compile.mode import JAX
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify
from tests.reference import (  # noqa: F401
    REFERENCE,
    assert_same,
    compare_with_reference,
    compile_function,
    scan,
)


def compile_standalone(inputs, outputs):
    """Return the standalone lowering of the graph, as PyMC's samplers build it."""
    fgraph = FunctionGraph(inputs, outputs, clone=True)
    JAX.optimizer.rewrite(fgraph)
    return jax_funcify(fgraph)


def get_program(fn, *args):
    fn._validate_inputs(args, {})
    return fn.vm.dry_run()[0]


def trace_parts(fn, *args):
    """Return the traced `compute` and `commit` parts of the program that `fn` runs for `args`."""
    fn._validate_inputs(args, {})
    program, call, _ = fn.vm.dry_run()
    executable, arguments = program.executable, list(call.arguments)
    parts = []
    if executable.compute is not None:
        parts.append(executable.compute.trace(*arguments))
        if executable.commit is not None:
            arguments.append(executable.compute(*arguments)[executable.committed[0]])
    if executable.commit is not None:
        parts.append(executable.commit.trace(*arguments))
    return parts


def compile_parts(fn, *args):
    return [part.lower().compile() for part in trace_parts(fn, *args)]


def lower_for_cuda(fn, *args):
    parts = (
        part.lower(lowering_platforms=("cuda",)) for part in trace_parts(fn, *args)
    )
    return "".join(part.as_text() for part in parts)


def count_allocated_bytes(fn, *args):
    usages = [part.memory_analysis() for part in compile_parts(fn, *args)]
    return sum(
        u.temp_size_in_bytes + u.output_size_in_bytes - u.alias_size_in_bytes
        for u in usages
    )


def count_equations(jaxpr):
    inner = [
        sub
        for eqn in jaxpr.eqns
        for sub in jax.extend.core.jaxprs_in_params(eqn.params)
    ]
    return len(jaxpr.eqns) + sum(map(count_equations, inner))


@contextmanager
def record_compilations():
    """Yield a list that receives the duration of each XLA compilation."""
    durations = []

    def record_duration(event, duration, **kwargs):
        if event.endswith("backend_compile_duration"):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record_duration)
    try:
        yield durations
    finally:
        monitoring.unregister_event_duration_listener(record_duration)


def run_in_subprocess(check, **environment):
    """Call the function `check` in a new process on the CPU, with `environment` added."""
    root = str(Path(__file__).parents[3])
    code = f"import sys; sys.path.append({root!r}); import {check.__module__} as m; m.{check.__name__}()"
    env = {**os.environ, "JAX_PLATFORMS": "cpu", **environment}
    subprocess.run([sys.executable, "-P", "-c", code], env=env, check=True, timeout=300)


@contextmanager
def repeat_in_thread(action, interval=1e-4):
    """Call `action` repeatedly on another thread during the block, and re-raise its error."""
    done = threading.Event()

    def repeat_action():
        while not done.wait(interval):
            action()

    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(repeat_action)
        try:
            yield thread
        finally:
            done.set()
        thread.result()
