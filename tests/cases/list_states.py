"""Loops whose state is a typed list, each written once for PyTensor and for NumPy.

A program takes a `Language`, a vector and a list of matrices, and returns a list.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor.conditional.op import ifelse
from pytensor.scan.utils import until
from pytensor.typed_list import empty_list, make_list


class Language(NamedTuple):
    xp: object
    #: ``run_loop(count, step, *states, stop=None)`` returns the last states.
    run_loop: Callable
    make_list: Callable
    make_empty: Callable
    set_item: Callable
    #: ``select(condition, make_true_value, make_false_value)``
    select: Callable


class PythonList(list):
    """A list whose methods return a new list, as those of a typed list do."""

    def __getitem__(self, index):
        result = super().__getitem__(index)
        return PythonList(result) if isinstance(index, slice) else result

    def __mul__(self, factor):
        return PythonList(item * factor for item in self)

    def append(self, item):
        return PythonList([*self, item])

    def extend(self, items):
        return PythonList([*self, *items])

    def insert(self, index, item):
        return self[:index].append(item).extend(self[index:])

    def length(self):
        return len(self)


def run_python_loop(count, step, *states, stop=None):
    for k in range(count):
        states = step(k, *states)
        states = states if isinstance(states, tuple) else (states,)
        if stop and stop(*states):
            break
    return states if len(states) > 1 else states[0]


def run_scan(count, step, *states, stop=None):
    def run_step(*arguments):
        results = step(*arguments)
        results = list(results) if isinstance(results, tuple) else [results]
        return (results, until(stop(*results))) if stop else results

    outputs = pytensor.scan(
        run_step, pt.arange(count), list(states), return_list=True, return_updates=False
    )
    states = [x if hasattr(x, "ttype") else x[-1] for x in outputs]
    return tuple(states) if len(states) > 1 else states[0]


def set_python_item(items, index, item):
    result = PythonList(items)
    result[index] = item
    return result


NUMPY = Language(
    np,
    run_python_loop,
    PythonList,
    lambda item_type: PythonList(),
    set_python_item,
    lambda condition, a, b: a() if condition else b(),
)
PYTENSOR = Language(
    pt,
    run_scan,
    make_list,
    empty_list,
    lambda items, index, item: items[index].set(item),
    lambda condition, a, b: ifelse(condition, a(), b()),
)


def make_inputs(seed=0, length=9, sides=(2, 3, 1, 4, 3)):
    rng = np.random.default_rng(seed)
    return rng.normal(size=length), [rng.normal(size=s) for s in pairwise(sides)]


def collect_prefixes(lang, x, matrices):
    step = lambda k, items: items.append(x[:k] ** 2)
    return lang.run_loop(x.shape[0], step, lang.make_empty(pt.dvector))


def collect_above_threshold(lang, x, matrices):
    step = lambda k, items: items.append(x[x > x[k]] * x[k])
    return lang.run_loop(x.shape[0], step, lang.make_list([x]))


def collect_activations(lang, x, matrices):
    step = lambda k, items: items.append(lang.xp.tanh(items[-1] @ matrices[k]))
    return lang.run_loop(matrices.length(), step, lang.make_list([x[:2]]))


def grow_rows(lang, x, matrices):
    def step(k, rows):
        return rows.append(lang.xp.concatenate([rows[k] * x[k], x[k][None]]))

    return lang.run_loop(x.shape[0], step, lang.make_list([lang.xp.ones(1)]))


def sweep_layers(lang, x, matrices):
    def step(k, vector, weights):
        output = lang.xp.tanh(vector @ weights[k])
        change = lang.xp.outer(vector, output)
        return output, lang.set_item(weights, k, weights[k] - 0.1 * change)

    return lang.run_loop(matrices.length(), step, x[:2], matrices)[1]


def replace_by_products(lang, x, matrices):
    def step(k, items):
        product = items[k] @ items[k + 1] * x[k]
        return lang.set_item(lang.set_item(items, k + 1, product), k, items[k].T)

    return lang.run_loop(matrices.length() - 1, step, matrices)


def split_at_positive(lang, x, matrices):
    def step(k, start, items):
        is_end = x[k] > 0
        items = lang.select(
            is_end, lambda: items.append(x[start : k + 1]), lambda: items
        )
        return lang.xp.where(is_end, k + 1, start), items

    return lang.run_loop(x.shape[0], step, np.int64(0), lang.make_empty(pt.dvector))[1]


def append_until_total(lang, x, matrices):
    step = lambda k, total, items: (total + abs(x[k]), items.append(x[k:] * total))
    states = np.float64(1), lang.make_empty(pt.dvector)
    return lang.run_loop(x.shape[0], step, *states, stop=lambda total, _: total > 3)[1]


def push_and_merge(lang, x, matrices):
    def step(k, stack):
        merge = lambda: stack[:-1].append(lang.xp.concatenate([stack[-1], x[k][None]]))
        return lang.select(x[k] > 0, merge, lambda: stack.append(x[:1] * x[k]))

    return lang.run_loop(x.shape[0], step, lang.make_list([x[:1]]))


def append_in_nested_loop(lang, x, matrices):
    def step(i, items):
        return lang.run_loop(i + 1, lambda j, items: items.append(x[j:i] * x[i]), items)

    return lang.run_loop(4, step, lang.make_empty(pt.dvector))


def insert_and_scale(lang, x, matrices):
    step = lambda k, items: (items * x[k]).insert(1, matrices[k].T)
    return lang.run_loop(3, step, matrices)


def swap_lists(lang, x, matrices):
    step = lambda k, a, b: (b.append(matrices[k] * x[k]), a)
    a, b = lang.run_loop(3, step, matrices, lang.make_empty(pt.dmatrix))
    return a.extend(b)


def collect_scalars(lang, x, matrices):
    def step(k, items):
        return items.extend(lang.make_list([matrices[k].sum(), items[-1] * x[k]]))

    return lang.run_loop(matrices.length(), step, lang.make_list([x[0]]))


PROGRAMS = [
    collect_prefixes,
    collect_above_threshold,
    collect_activations,
    grow_rows,
    sweep_layers,
    replace_by_products,
    split_at_positive,
    append_until_total,
    push_and_merge,
    append_in_nested_loop,
    insert_and_scale,
    swap_lists,
    collect_scalars,
]


def compute_cost(lang, items):
    """Return a scalar that depends on each element of `items`, and on their order."""
    step = lambda k, total: total + lang.xp.sin(items[k] + k).sum()
    return lang.run_loop(items.length(), step, np.float64(0))


def run_with_numpy(program, x, matrices):
    return program(NUMPY, x, PythonList(matrices))


def estimate_gradients(program, x, matrices, step=1e-6):
    """Return central differences of `compute_cost`, for `x` and then each of `matrices`."""
    gradients = []
    for array in x, *matrices:
        gradients.append(np.zeros_like(array))
        for index in np.ndindex(array.shape):
            center = array[index]
            for sign in 1, -1:
                array[index] = center + sign * step
                cost = compute_cost(NUMPY, run_with_numpy(program, x, matrices))
                gradients[-1][index] += sign * cost / (2 * step)
            array[index] = center
    return gradients
