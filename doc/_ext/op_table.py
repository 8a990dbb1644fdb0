"""The ``op-table`` directive: PyTensor's Ops, grouped by lowering strategy."""

from collections import defaultdict
from typing import get_args

from docutils.nodes import Node
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective


class OpTable(SphinxDirective):
    def run(self) -> list[Node]:
        from pytensor.link.jax.coverage import LoweringStrategy, build_table_rows

        op_names = defaultdict(list)
        for name, strategy in build_table_rows():
            op_names[strategy].append(f"``{name}``")
        lines = [".. list-table::", "   :header-rows: 1", "   :widths: 1 5", ""]
        lines += ["   * - Lowering", "     - Ops"]
        for strategy in get_args(LoweringStrategy.__value__):
            lines.append(f"   * - {strategy.capitalize()}")
            lines.append(f"     - {', '.join(op_names[strategy])}")
        return self.parse_text_to_nodes("\n".join(lines))


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("op-table", OpTable)
    return {"parallel_read_safe": True}
