"""A stored sample covers every class of the fork that a user's pickle can name."""

import io
import pickle
from importlib import import_module

from pytensor.graph import Op, Variable
from tests.fork.conftest import ROOT
from tests.stored.test_stored import read_pickle


def test_every_op_and_variable_class_is_in_a_stored_pickle():
    stored_classes = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            value = super().find_class(module, name)
            stored_classes.update(getattr(value, "__mro__", ()))
            return value

    for name in "ops", "loops", "pullbacks":
        RecordingUnpickler(io.BytesIO(read_pickle(f"3.4.1+dyn.6-{name}"))).load()
    # The Ops under link/ exist only while JAX traces.
    modules = [
        import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for path in ROOT.glob("pytensor/**/[!_]*.py")
        if not path.is_relative_to(ROOT / "pytensor/link")
    ]
    defined_classes = {
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, Op | Variable)
        and value.__module__ == module.__name__
    }
    assert defined_classes
    assert [x.__name__ for x in defined_classes - stored_classes] == []
