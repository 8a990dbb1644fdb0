"""Lowerings for hoisted nodes whose errors are raised only if the loop reaches their use."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pytensor.graph.basic import Apply
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.status import Status
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.scan.deferred_errors import DeferErrors, RaiseDeferred


@rule(DeferErrors, always=True)
def lower_defer_errors(scope: Scope, node: Apply, *inputs: Value) -> list[Value]:
    """Return the inner graph's outputs, the last of which is the code of its first error."""
    path, requirements = scope.path, scope.requirements[-1]
    first_code = len(scope.status_builder.error_codes)
    first_requirement = len(requirements)
    try:
        *values, code = scope.interpreter.run_graph(scope, node.op.fgraph, inputs)
    except (ArithmeticError, AssertionError, LookupError, ValueError) as error:
        code, scope.path = np.int32(scope.register_error(error)), path
        types = [x.type for x in node.outputs[:-1]]
        values = [np.zeros([n or 0 for n in t.shape], t.dtype) for t in types]
    del requirements[first_requirement:]
    codes = range(1, len(scope.planner.checks) + 1)
    failures = scope.status_builder.extract_codes(first_code, codes)
    if failures and isinstance(code, Padded):
        code = Status.from_codes(failures, {}).code
    return [*values, code]


@jax_funcify.register(RaiseDeferred)
def jax_funcify_RaiseDeferred(op: RaiseDeferred, **kwargs: Any) -> Callable[..., Any]:
    """Only symbolic shapes bypass the rule, and they have no checks."""
    return lambda value, code: value


@rule(RaiseDeferred, always=True)
def lower_raise_deferred(
    scope: Scope, node: Apply, value: Padded, code: Padded
) -> Padded:
    """Return `value`, and raise the error that `code` identifies, unless it is 0."""
    if not code.is_known:
        scope.status_builder.add_status(Status(code.data, {}))
    elif code.data:
        raise scope.planner.checks[int(code.data) - 1].make_exception()
    return value
