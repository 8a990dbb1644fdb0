"""The registry of rules, which lower Ops on padded values."""

from collections.abc import Callable
from functools import singledispatch
from typing import NamedTuple

from pytensor.graph.op import Op
from pytensor.link.jax.core.padded import Value
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.tensor.elemwise import Elemwise


type RuleFunction = Callable[..., Value]


class Rule(NamedTuple):
    """The arguments of a registration; see `rule`."""

    function: RuleFunction
    always: bool


@singledispatch
def _dispatch_rule(op: object) -> Rule | None:
    return None


def rule[F: RuleFunction](*op_types: type, always: bool = False) -> Callable[[F], F]:
    """Register ``function(scope, node, *inputs)`` for `op_types` and their subclasses.

    Tensors arrive as `Padded` values. The function returns one output or a sequence of
    them, each a `Padded` value or an array with no padding. It may return
    ``NotImplemented`` to have the node run at its exact shape, as if it had no rule.
    The rule of a scalar Op also applies to its `Elemwise`. A second rule for one type raises
    `ValueError`.

    Parameters
    ----------
    always
        Apply the rule even if no input is padded. Otherwise such nodes keep the
        lowering that `jax_funcify` gives them.

    Examples
    --------
    .. code-block:: python

        @rule(SumOfSquares)
        def lower_sum_of_squares(scope, node, x):
            return (scope.fill(x, 0) ** 2).sum()
    """

    def register_rule(function: F) -> F:
        for op_type in op_types:
            if op_type in _dispatch_rule.registry:
                raise ValueError(
                    f"{op_type.__name__} already has a rule. Register yours for a subclass."
                )
        for op_type in op_types:
            _dispatch_rule.register(op_type, lambda op: Rule(function, always))
        return function

    return register_rule


def get_rule_for_type(op_type: type) -> Rule | None:
    """Return the rule of `op_type` or of its nearest base class that has one."""
    return _dispatch_rule.dispatch(op_type)(None)


def get_rule(op: Op) -> Rule | None:
    """Return the rule of `op`, or that of its scalar Op if it is an `Elemwise`."""
    return get_rule_for_type(type(op.scalar_op if type(op) is Elemwise else op))


def get_ops_with_rule() -> list[type]:
    return [cls for cls in _dispatch_rule.registry if cls is not object]


def has_foreign_dispatch(op_type: type) -> bool:
    """Return whether another library registered the `jax_funcify` lowering of `op_type`."""
    return not is_built_in(jax_funcify.dispatch(op_type))


def has_foreign_lowering(op: Op) -> bool:
    """Like `has_foreign_dispatch`, for `op` or the scalar Op that it applies."""
    scalar_op = getattr(op, "scalar_op", op)
    return has_foreign_dispatch(type(op)) or has_foreign_dispatch(type(scalar_op))


def is_built_in(function: Callable[..., object]) -> bool:
    """Return whether `function` is defined in the `pytensor` package."""
    # `functools.wraps` copies `__module__` to a user's wrapper, but not `__globals__`.
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return str(module).startswith("pytensor.")
