"""Let mypy accept upstream's generic classes without type arguments, as upstream writes them.

Their type variables have no defaults, so ``disallow_any_generics`` would require
``Variable[Any, Any]`` in every signature.
"""

from collections.abc import Callable

from mypy.nodes import TypeInfo
from mypy.plugin import AnalyzeTypeContext, Plugin
from mypy.types import AnyType, Instance, Type, TypeOfAny


UPSTREAM_MODULES = (
    *("pytensor.graph.basic", "pytensor.graph.type", "pytensor.tensor.variable"),
    *("pytensor.compile.sharedvalue", "pytensor.scalar.basic"),
)


class UpstreamGenericsPlugin(Plugin):
    def get_type_analyze_hook(
        self, fullname: str
    ) -> Callable[[AnalyzeTypeContext], Type] | None:
        if fullname.rpartition(".")[0] not in UPSTREAM_MODULES:
            return None
        symbol = self.lookup_fully_qualified(fullname)
        info = symbol and symbol.node
        if not (isinstance(info, TypeInfo) and info.type_vars):
            return None

        def fill_type_arguments(context: AnalyzeTypeContext) -> Type:
            explicit = [context.api.analyze_type(x) for x in context.type.args]
            return Instance(
                info,
                explicit or [AnyType(TypeOfAny.explicit)] * len(info.type_vars),
            )

        return fill_type_arguments


def plugin(version: str) -> type[Plugin]:
    return UpstreamGenericsPlugin
