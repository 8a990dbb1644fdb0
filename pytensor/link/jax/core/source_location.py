"""Finding the line of the user's code that created a node."""

import sys
from collections import ChainMap, deque
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import HasInnerGraph, HasMultipleInnerGraph
from pytensor.tensor.rewriting.jax_traces import get_user_trace


#: Packages that build graphs on a user's behalf.
LIBRARIES = "pytensor", "pymc", "pymc_extras"


class Frame(NamedTuple):
    """A stack frame in a variable's ``tag.trace``."""

    file: str
    line: int
    function: str
    text: str | None

    def __str__(self) -> str:
        location = f"{self.file}, line {self.line}"
        return f"{location}: {self.text}" if self.text else location

    def get_library_path(self) -> tuple[str, ...]:
        """Return the parts of `file`, from its package on, or ``()`` if it is the user's."""
        path = PurePath(self.file)
        for name in LIBRARIES:
            for directory in getattr(sys.modules.get(name), "__path__", ()):
                if path.is_relative_to(directory):
                    return name, *path.relative_to(directory).parts
        is_stdlib = any(
            getattr(sys.modules.get(name), "__file__", None) == self.file
            for name in sys.stdlib_module_names.intersection([path.stem])
        )
        return ("python", path.name) if is_stdlib or "<frozen " in self.file else ()

    def is_scan_body_call(self) -> bool:
        """Return whether this is `scan`, calling the function that builds a loop body."""
        return self.get_library_path() == ("pytensor", "scan", "basic.py")

    def is_model_transform(self) -> bool:
        """Return whether this is PyMC, deriving a density or a function from a model."""
        match self.get_library_path():
            case ("pymc", "sampling" | "variational" | "step_methods", *_):
                return True
            case ("pymc", "model" | "pytensorf.py", *_):
                return "logp" in self.function or self.function.startswith("compile")
        return False


def find_user_line(path: Sequence[Apply]) -> str:
    """Return the file, line number and text of the code that created the last node of `path`.

    A node may have no line of its own, if a rewrite or PyMC made it. The line of the nearest
    variable that has one is then used, or else that of an enclosing node.
    """
    ops = [node.op for node in path if isinstance(node.op, HasMultipleInnerGraph)]
    graphs = [graph for op in ops for graph in op.inner_graphs.values()]
    inner_traces = ChainMap(*(getattr(graph, "traces", {}) for graph in graphs[::-1]))
    for depth, node in reversed([*enumerate(path)]):
        for variable in _iter_ancestors(node):
            is_inner = depth > 0 or variable in inner_traces
            for trace in inner_traces.get(variable) or get_user_trace(variable):
                frames = [Frame(*fields) for fields in trace]
                # Any other variable of an inner graph comes from a library or a rewrite.
                if not is_inner or any(frame.is_scan_body_call() for frame in frames):
                    if line := _find_user_frame(variable, frames):
                        return str(line)
    return "an unknown line"


def _find_user_frame(variable: Variable, frames: Sequence[Frame]) -> Frame | None:
    """Return the innermost of `frames` in the user's code, if it locates `variable`."""
    # The line of an input is not informative, unless it declares a PyMC model variable.
    is_informative = variable.owner is not None
    for frame in reversed(frames):
        if not (library_path := frame.get_library_path()):
            return frame if is_informative else None
        if frame.is_model_transform():
            break
        is_informative |= library_path[0] == "pymc" and variable.name is not None
    return None


def _iter_ancestors(node: Apply) -> Iterator[Variable]:
    """Yield the outputs and inner outputs of `node` and their ancestors, breadth first."""
    inner_outputs = node.op.inner_outputs if isinstance(node.op, HasInnerGraph) else ()
    queue = deque([*node.outputs, *inner_outputs])
    seen = set(queue)
    while queue:
        yield (variable := queue.popleft())
        for source in variable.owner.inputs if variable.owner else ():
            if source not in seen:
                seen.add(source)
                queue.append(source)
