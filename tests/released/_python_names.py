"""Prints the surface of the documented Python names, as surface.py describes it."""

import collections
import importlib
import inspect
import json
import sys
import tempfile
import types

MODULES = ("gpuledger", "gpuledger.sim", "gpuledger.inprocess.torch")
PRIVATE_CONSTRUCTORS = ("Context", "Lease", "Turn")
BLOCK_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")

offers, demands = set(), collections.defaultdict(set)


def describe_function(name, function):
    offers.add(f"{name} is {'async' if inspect.iscoroutinefunction(function) else 'callable'}")
    needs = demands[f"{name} needs"]
    parameters = inspect.signature(function).parameters.values()
    for position, parameter in enumerate(p for p in parameters if p.name != "self"):
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            offers.add(f"{name} takes {parameter.name} at position {position}")
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            offers.add(f"{name} takes {parameter.name} by name")
        if parameter.default is not parameter.empty:
            offers.add(f"{name} has the default {parameter.name}={parameter.default!r}")
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            needs.add(parameter.name)


def describe_class(name, cls, public):
    for base in cls.__mro__[1:]:
        if base.__module__ == "builtins" or base in public:
            offers.add(f"{name} is a subclass of {base.__name__}")
    if cls.__name__ not in PRIVATE_CONSTRUCTORS and inspect.isfunction(cls.__init__):
        describe_function(name, cls.__init__)
    offers.update(f"{name} has {method}" for method in BLOCK_METHODS if hasattr(cls, method))
    fields = getattr(cls, "__dataclass_fields__", ())
    for attribute in {*dir(cls), *fields} - set(dir(Exception)):
        if not attribute.startswith("_"):
            offers.add(f"{name} has {attribute}")
            if inspect.isroutine(value := getattr(cls, attribute, None)):
                describe_function(f"{name}.{attribute}", value)


def describe_instance(name, instance):
    """For what only an instance has, and for a class that users get but cannot import."""
    offers.update(f"{name} has {x}" for x in dir(instance) if not x.startswith("_"))


sys.modules["torch"] = types.ModuleType("torch")  # the helper's names do not depend on it
modules = [importlib.import_module(name) for name in MODULES]
names = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
names["gpuledger.__version__"] = modules[0].__version__
for name, value in names.items():
    offers.add(f"{name} exists")
    if inspect.isclass(value):
        describe_class(name, value, list(names.values()))
    elif callable(value):
        describe_function(name, value)

with tempfile.TemporaryDirectory() as folder:
    node = names["gpuledger.sim.SimulatedNode"].create(folder, [1 << 30])
    describe_instance("gpuledger.sim.SimulatedNode", node)
    describe_instance("a simulated GPU", node.gpus()[0])
refusal = {"code": "no_room", "detail": "", "lease": {"refusal": None}}
describe_instance("gpuledger.Refused", names["gpuledger.Refused"](refusal))

print(json.dumps({"offers": list(offers), "demands": {k: list(v) for k, v in demands.items()}}))
