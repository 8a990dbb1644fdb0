"""What a schedule may assume about the inputs of a Scan. It is the key of the schedule cache."""

from collections.abc import Sequence
from typing import NamedTuple

from pytensor.bounds import Expr, Interval, Size, Symbol, get_symbols, less_equal
from pytensor.bounds.expr import Atom, combine_linear
from pytensor.bounds.polyhedra import get_coefficient, substitute_atoms
from pytensor.graph.basic import Apply
from pytensor.link.jax.core import abstract_values
from pytensor.link.jax.core.abstract_values import get_expr, is_discrete
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.loops.polyhedral.lifting import load_initial_value
from pytensor.link.jax.loops.polyhedral.statements import Buffer
from pytensor.link.jax.loops.polyhedral.tensors import SymbolicTensor, make_progression
from pytensor.scan.rewriting.ragged import is_ragged


#: A constant, and pairs of a parameter's index and its coefficient.
type EncodedSize = tuple[int, tuple[tuple[int, int], ...]]


class InputSignature(NamedTuple):
    """The dtype and shape of one input, in terms of numbered parameters."""

    dtype: str
    shape: tuple[EncodedSize, ...]
    #: The first element and the step, for an integer scalar or arithmetic progression.
    progression: tuple[EncodedSize, int] | None


class ScanSignature(NamedTuple):
    """The `inputs` of a Scan, and the range of each parameter."""

    inputs: tuple[InputSignature, ...]
    ranges: tuple[Interval, ...]
    #: The value of each parameter in the current trace, which a schedule does not depend on.
    atoms: list[Atom]

    @classmethod
    def from_inputs(
        cls, scope: Scope, node: Apply, inputs: Sequence[Padded], is_nest: bool
    ) -> "ScanSignature":
        """Return the signature of the Scan `node`, applied to `inputs`.

        If it `is_nest` or is ragged, guard that input lengths are at least its constant trip count.
        Only then are its iterations provably within a dynamic axis.
        """
        atoms: dict[Atom, int] = {}
        pairs = zip(inputs, node.inputs)
        signatures = tuple(_describe_input(x, v.type.dtype, atoms) for x, v in pairs)
        needs_guards = atoms and (is_nest or is_ragged(node.op))
        minimum = get_expr(inputs[0]) if needs_guards else 0
        ranges = tuple(_guard_range(scope, atom, minimum) for atom in atoms)
        return cls(signatures, ranges, list(atoms))

    def make_inputs(self, node: Apply) -> tuple[list[Symbol], list[SymbolicTensor]]:
        """Return new parameters, and the inputs of the Scan `node` in terms of them."""
        parameters = [*map(Symbol, map(str, self.atoms), self.ranges)]

        def decode_size(size: EncodedSize) -> Size:
            terms = ((k, Expr({parameters[i]: 1}, 0)) for i, k in size[1])
            return combine_linear(terms) + size[0]

        tensors = []
        for k, (dtype, encoded_shape, progression) in enumerate(self.inputs):
            shape = tuple(map(decode_size, encoded_shape))
            if progression is None:
                name = node.inputs[k].name or f"input{k}"
                x: SymbolicTensor = load_initial_value(Buffer(shape, dtype, k, name))
            else:
                start, step = progression
                x = make_progression(shape, dtype, decode_size(start), step)
            tensors.append(x)
        return parameters, tensors


def _describe_input(x: Padded, dtype: str, atoms: dict[Atom, int]) -> InputSignature:
    """Return the signature of `x`, and number in `atoms` the parameters that it adds."""

    def encode_size(size: Size) -> EncodedSize:
        if isinstance(size, int):
            return size, ()
        terms = ((atoms.setdefault(a, len(atoms)), k) for a, k in size.terms.items())
        return size.constant, tuple(terms)

    progression = None
    if is_discrete(x) and dtype != "uint64" and x.data.size:
        if x.ndim == 0:
            progression = encode_size(get_expr(x)), 0
        elif x.ndim == 1 and (x.is_known or x.index_function):
            index = Symbol("<position>", Interval(0, len(x.data) - 1))
            element = abstract_values.get_element_expr(x, index.as_expr())
            start = substitute_atoms(element, {index: 0})
            if index not in get_symbols(start):
                progression = encode_size(start), get_coefficient(element, index)
    return InputSignature(dtype, tuple(map(encode_size, x.lengths)), progression)


def _guard_range(scope: Scope, atom: Atom, n: Size) -> Interval:
    """Return the range of `atom`, after adding the guard ``atom >= n`` if it holds."""
    low, high = atom.range.low, atom.range.high
    if isinstance(atom, Symbol) and isinstance(n, int) and low == 0 < n <= high:
        if scope.guard_or_false(less_equal(n, atom.as_expr())):
            return Interval(n, high)
    return atom.range
