"""Random expressions of a given shape, over the variables in scope."""

from dataclasses import dataclass, field, replace
from itertools import permutations
from random import Random
from typing import NamedTuple

from tests.fuzz.imperative.syntax import Expression


#: Any other dimension belongs to one variable, and its length is not known in advance.
DIMENSIONS = "n", "m", "d"


class Variable(NamedTuple):
    name: str
    dimensions: tuple[str, ...]
    dtype: str


class Counter(NamedTuple):
    """A loop's counter, which stays `margin` away from both ends of `dimension`."""

    name: str
    dimension: str
    margin: int


class Axis(NamedTuple):
    """Any of the `windows` of `dimension`, which all have one length."""

    dimension: str
    windows: tuple[str, ...] = (":",)
    may_be_empty: bool = False


def get_axes(variable):
    return tuple(Axis(x, (":",), x not in DIMENSIONS) for x in variable.dimensions)


@dataclass(frozen=True)
class Context:
    """What is in scope. Loops write the `targets`, and read one with probability `feedback`."""

    random: Random
    features: frozenset[str]
    feedback: float
    state_dimensions: tuple[tuple[str, ...], ...]
    variables: list[Variable]
    targets: tuple[Variable, ...] = ()
    counters: tuple[Counter, ...] = ()
    #: The names given out so far, in all scopes.
    names: list[str] = field(default_factory=list)

    def enter_scope(self, **changes):
        return replace(self, variables=list(self.variables), **changes)

    def create_name(self, prefix):
        self.names.append(f"{prefix}{len(self.names)}")
        return self.names[-1]

    def choose_option(self, *options):
        return self.random.choice(options)

    def flip_coin(self, probability, feature=None):
        is_enabled = feature is None or feature in self.features
        return is_enabled and self.random.random() < probability

    def choose_recent(self, items):
        """Choose among `items`, the last ones more often, so that most results are used."""
        weights = [1.5**k for k in range(len(items))]
        return self.random.choices(items, weights)[0]

    def find_counters(self, dimension):
        return [x for x in self.counters if x.dimension == dimension]

    def find_integer_scalars(self):
        return [x.name for x in self.variables if x[1:] == ((), "int64")]


def draw_index(context, dimension, avoid=()):
    """Return an index in range of `dimension`, if possible from a counter not in `avoid`."""
    counters = context.find_counters(dimension)
    integers = [*context.find_integer_scalars(), *(x.name for x in context.counters)]
    if dimension not in DIMENSIONS:
        return context.choose_option("0", "-1")
    if integers and context.flip_coin(0.25, "indirect"):
        k = context.choose_option(*integers)
        lookup = f"order[{k} % n]" if dimension == "n" else f"{k} // 2 % {dimension}"
        return context.choose_option(f"{k} % {dimension}", lookup)
    if not counters or context.flip_coin(0.05):
        return context.choose_option("0", "1", "-1")
    unused = [x for x in counters if not any(x.name in index for index in avoid)]
    i, _, margin = context.choose_option(*(unused or counters))
    neighbors = [f"{i} - 1", f"{i} - 1", f"{i} + 1"] * margin
    return context.choose_option(*[i] * 5, *neighbors, f"{dimension} - 1 - {i}")


def draw_axis(context, dimension):
    """Return all of `dimension`, or a window whose bounds may follow a counter."""
    counters = context.find_counters(dimension)
    if dimension not in DIMENSIONS:
        return Axis(dimension, (":",), True)
    if counters and dimension == "n" and context.flip_coin(0.3, "indirect"):
        i = context.choose_option(*counters).name
        ragged = f"order[{i}] : order[{i}] + order[-1 - {i}] % 5", f": order[{i}]"
        return Axis("n", (context.choose_option(*ragged, f"{i} % 3 :: 3"),), True)
    if counters and context.flip_coin(0.7, "windows"):
        i, _, margin = context.choose_option(*counters)
        windows, may_be_empty = context.choose_option(
            ((f":{i}", f":{i}", f"1 : {i} + 1"), not margin),
            ((f": {i} + 1", f": {i} + 1", f"{i}::-1"), False),
            ((f"{i}:", f"{i}:", f": {dimension} - {i}"), False),
            ((f"{i} + 1 :",), not margin),
            ((f"xp.maximum({i} - 3, 0) : {i} + 1",), False),
        )
        return Axis(dimension, windows, may_be_empty)
    if context.flip_coin(0.15):
        return Axis(dimension, ("1:", ":-1"))
    return Axis(dimension)


def draw_subscript(context, variable, axes, positions):
    """Return the subscript that selects `axes` at these `positions` of `variable`."""
    indices = []
    for k, dimension in enumerate(variable.dimensions):
        if k in positions:
            indices.append(context.choose_option(*axes[positions.index(k)].windows))
        else:
            indices.append(draw_index(context, dimension, indices))
    return ", ".join(indices)


def draw_load(context, axes, variables=None):
    """Return a read of shape `axes` from one of `variables`, or None if none has it."""
    if variables is None:
        others = [x for x in context.variables if x not in context.targets]
        preferred = context.targets if context.flip_coin(context.feedback) else others
        return draw_load(context, axes, preferred) or draw_load(
            context, axes, context.variables
        )
    candidates = [
        (x, positions)
        for x in variables
        for positions in permutations(range(len(x.dimensions)), len(axes))
        if [x.dimensions[k] for k in positions] == [axis.dimension for axis in axes]
    ]
    if not candidates:
        return None
    if context.flip_coin(0.4):
        # A matrix can follow two counters, as the operand of a contraction does.
        candidates.sort(key=lambda item: item[0].dimensions == ("n", "n"))
        candidates = candidates[-2:]
    variable, positions = context.choose_recent(candidates)
    subscript = draw_subscript(context, variable, axes, positions)
    text = variable.name + f"[{subscript}]" * bool(subscript.strip(":, "))
    text += ".T" * (positions == (1, 0))
    if variable.dtype.startswith("int"):
        text = f"xp.sin({text}.astype('int64'))"
    return Expression(text, (), axes)


def draw_condition(context):
    integers = [*context.find_integer_scalars(), *(x.name for x in context.counters)]
    if integers and context.flip_coin(0.3):
        template = context.choose_option("{} % 3 > 0", "{} > 3", "{} < n // 2")
        return Expression(template.format(context.choose_option(*integers)), (), None)
    threshold = context.choose_option(-0.31, 0.13, 0.57, 0.93)
    return Expression(f"{{}} > {threshold}", (draw_expression(context, (), 1),), None)


def draw_reduction(context, axes, depth):
    variable = context.choose_recent([x for x in context.variables if x.dimensions])
    inner = draw_axis(context, context.choose_option(*variable.dimensions))
    if len(axes) == 2 or context.flip_coin(0.5):
        split = int(len(axes) == 2 or context.flip_coin(0.7))
        shapes = (*axes[:split], inner), (inner, *axes[split:])
        operands = tuple(draw_expression(context, x, depth - 1) for x in shapes)
        return Expression("({} @ {} / 16)", operands, axes)
    templates = ["({}.sum(-1) / 16)", "xp.log(1 + ({} ** 2).sum(-1))"]
    templates += ["{}.max(-1)", "{}.mean(-1)"] * (not inner.may_be_empty)
    if not axes and context.flip_coin(0.5, "masks"):
        templates = ["({0}[{0} > 0.13].sum() / 16)"]
    operand = draw_expression(context, (*axes, inner), depth - 1)
    return Expression(context.choose_option(*templates), (operand,), axes)


def draw_expression(context, axes, depth):
    """Return a float expression of shape `axes`, with at most `depth` levels of operators."""

    def combine_operands(template, *shapes):
        operands = tuple(draw_expression(context, x, max(depth - 1, 0)) for x in shapes)
        return Expression(template, operands, axes)

    if depth == 0 or context.flip_coin(0.2):
        load = draw_load(context, axes)
        return load or combine_operands("({}[:, None] * {})", axes[:1], axes[1:])
    if context.flip_coin(0.3, "reductions"):
        return draw_reduction(context, axes, depth)
    if len(axes) == 2 and context.flip_coin(0.3):
        template = context.choose_option("xp.outer({}, {})", "({}[:, None] - {})")
        return combine_operands(template, axes[:1], axes[1:])
    if context.flip_coin(0.15, "branches"):
        operands = draw_condition(context), *combine_operands("", axes, axes).operands
        return Expression("xp.where({}, {}, {})", operands, axes)
    if context.flip_coin(0.3):
        unary = ["xp.tanh({})", "xp.sin({})", "(0.5 * {})", "(1 - {})"]
        unary += ["({}.cumsum() / 16)"] * (len(axes) == 1 and context.flip_coin(0.3))
        return combine_operands(context.choose_option(*unary), axes)
    binary = "({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (2 + {} ** 2))"
    second = axes[1:] if context.flip_coin(0.3) else axes
    return combine_operands(
        context.choose_option(*binary, "xp.maximum({}, {})"), axes, second
    )
