"""Finds the tensors that are alive as an error passes, with the role and the module of each."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any
from urllib.parse import unquote

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tracekit.record import internals
from tracekit.record.model.modules import Discovered, name_modules, resident, storages
from tracekit.record.objects import live_instances
from tracekit.store.out_of_memory import Alive

# A weight reaches its product through a cast and a transpose at most.
_MOST_HOPS_TO_A_WEIGHT = 2


class Census:
    """`frames` are those of the traceback, outermost first."""

    def __init__(self, frames: Sequence[FrameType]) -> None:
        self._found = Discovered(name_modules(_outermost(live_instances(nn.Module))))
        self._found.optimizers = [o for o in live_instances(Optimizer) if "state" in vars(o)]
        self._paths = {module: unquote(path) for path, module in self._found.modules.items()}
        # Reading the variables of a frame that is still running would keep them alive.
        methods = [f.f_locals for f in frames if f.f_code.co_varnames[:1] == ("self",)]
        self.in_optimizer = any(isinstance(names.get("self"), Optimizer) for names in methods)
        self._calls = [
            (self._paths[names["self"]], names)
            for names in methods
            if isinstance(names.get("self"), nn.Module) and names["self"] in self._paths
        ]

    @property
    def failing_module(self) -> str | None:
        return self._calls[-1][0] if self._calls else None

    @property
    def input_shape(self) -> list[int] | None:
        names = self._calls[0][1] if self._calls else {}
        return first_shape([value for name, value in names.items() if name != "self"])

    def blocks(self, device: str) -> list[Alive]:
        """Each storage once, under the first role that claims it."""
        blocks = {
            held.address: Alive(
                bytes=held.bytes,
                role=held.role,
                module=self._module_of(unquote(held.name)),
                name=unquote(held.name),
            )
            for held in resident(self._found)
            if held.device == device
        }
        with internals.without_subclass_hooks():
            for tensor, role, module, name in self._tensors():
                for storage in storages(tensor):
                    if str(storage.device).removesuffix(":0") == device.removesuffix(":0"):
                        shape = None if tensor.is_nested else list(tensor.shape)
                        block = Alive(
                            bytes=storage.nbytes(), role=role, module=module, name=name, shape=shape
                        )
                        blocks.setdefault(storage.data_ptr(), block)
        return list(blocks.values())

    def _module_of(self, name: str) -> str | None:
        known = self._found.modules
        while name and name not in known:
            name = name.rpartition(".")[0]
        return name or None

    def _tensors(self) -> Iterator[tuple[Tensor, str, str | None, str | None]]:
        for path, names in self._calls:
            for name, value in names.items():
                if isinstance(value, Tensor):
                    yield value, "activations", path, name
        tensors = live_instances(Tensor)
        yield from ((saved, "activations", path, None) for saved, path in self._saved(tensors))
        for tensor in tensors:
            yield tensor, "activations" if _node_of(tensor) else "other", None, None

    def _saved(self, tensors: list[Tensor]) -> Iterator[tuple[Tensor, str | None]]:
        """A node belongs to the module of its weight. One with none is somewhere around that."""
        owners = {id(p): self._module_of(n) for n, p in self._found.parameters().items()}
        pending = [node for tensor in tensors if (node := _node_of(tensor))]
        nodes = dict.fromkeys(pending)
        while pending:
            sources = [source for source in _sources(pending.pop()) if source not in nodes]
            nodes |= dict.fromkeys(sources)
            pending += sources
        root, latest = next(iter(self._found.modules), None), None
        for node in sorted(nodes, key=internals.node_number):
            own = _weights_module(node, owners, _MOST_HOPS_TO_A_WEIGHT)
            latest = own or latest
            around = latest and (latest.rpartition(".")[0] or root)
            yield from ((saved, own or around) for saved in internals.saved_tensors(node))


def first_shape(values: object) -> list[int] | None:
    tensors = (leaf for leaf in internals.leaves(values) if isinstance(leaf, Tensor))
    return next((list(t.shape) for t in tensors if not t.is_nested and t.ndim), None)


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """The compiler's wrappers and graphs hold the user's parameters too."""
    own = [
        module
        for module in modules
        if internals.is_constructed(module)
        and module is internals.unwrapped(module)
        and not isinstance(module, torch.fx.GraphModule)
    ]
    children = {id(internals.unwrapped(child)) for module in own for child in module.children()}
    return [module for module in own if id(module) not in children]


def _node_of(tensor: Tensor) -> Any:
    with suppress(RuntimeError):  # A view whose base has changed refuses to tell.
        return tensor.grad_fn
    return None


def _sources(node: Any) -> list[Any]:
    with suppress(RuntimeError):
        return [source for source, _ in node.next_functions if source is not None]
    return []


def _weights_module(node: Any, owners: dict[int, str | None], hops: int) -> str | None:
    for source in _sources(node):
        if path := owners.get(id(getattr(source, "variable", None))):
            return path
    # Only what has one source and saves nothing merely passes a weight on.
    for source in _sources(node) if hops else ():
        passes_on = (
            len(source.next_functions) == 1 and next(internals.saved_tensors(source), None) is None
        )
        if passes_on and (path := _weights_module(source, owners, hops - 1)):
            return path
    return None
