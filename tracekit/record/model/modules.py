"""Finds a step's modules and optimizers, marks the modules in a trace, and lists their memory."""

import gc
import inspect
import string
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch._C._autograd import _record_function_with_args_enter, _record_function_with_args_exit
from torch._dynamo import eval_frame
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from tracekit.marks import MODULE_PREFIX
from tracekit.record.model.calls import Region, Watcher, watching
from tracekit.store.case import Resident

# The profiler garbles any other character in a name, so paths hold them percent-encoded.
_KEPT_IN_TRACES = " " + string.punctuation.translate(str.maketrans("", "", '"\\%'))

Role = Literal["parameters", "buffers", "gradients", "optimizer"]


@dataclass
class Discovered:
    """What a step uses. `modules` maps paths to modules: every root, then all that it holds."""

    modules: dict[str, nn.Module] = field(default_factory=dict)
    optimizers: list[Optimizer] = field(default_factory=list)
    compiled: bool = False

    def parameters(self) -> dict[str, Tensor]:
        """Each parameter once, by name, with those that only an optimizer knows."""
        named = dict(_named_tensors(self.modules, nn.Module.named_parameters))
        known = set(map(id, named.values()))
        for tensor in _optimized(self.optimizers):
            if id(tensor) not in known:
                known.add(id(tensor))
                named[f"parameter {len(named)}"] = tensor
        return named


def discover(step: Callable[[], object]) -> Discovered:
    """Run `step` once, and once more eagerly if compiled code has kept its model out of sight."""
    with discovering() as discovered:
        step()
    if discovered.compiled and not discovered.parameters():
        with torch.compiler.set_stance("force_eager"), discovering() as discovered:
            step()
        discovered.compiled = True
    return discovered


@contextmanager
def discovering() -> Iterator[Discovered]:
    """Watch a step that someone else runs, as it is. The result is filled in on leaving."""
    discovered = Discovered()
    with closing(_Finder()) as finder, watching(finder):
        yield discovered
    discovered.modules, discovered.optimizers = finder.conclude()
    discovered.compiled = finder.saw_compiled


def mark_modules(discovered: Discovered) -> AbstractContextManager[None]:
    """Annotate each module call with its path. A compiled region is marked only as a whole."""
    return watching(_Marker(discovered))


def resident(discovered: Discovered) -> list[Resident]:
    """The live storages of parameters, buffers, gradients and optimizer state, each once."""
    found: dict[tuple[str, int], Resident] = {}
    for role, name, tensor in _held_tensors(discovered):
        for storage in storages(tensor):
            device, address = str(storage.device), storage.data_ptr()
            entry = Resident(device, address, storage.nbytes(), role, name)
            found.setdefault((device, address), entry)
    return list(found.values())


def storages(tensor: Tensor) -> Iterator[torch.UntypedStorage]:
    """The memory behind a tensor: that of its parts if it is sparse or a wrapper, as DTensor is."""
    if nn.parameter.is_lazy(tensor):
        return
    if is_traceable_wrapper_subclass(tensor):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.is_sparse:
        parts = [tensor._indices(), tensor._values()]
    else:
        with suppress(RuntimeError):  # Opaque layouts do not show their memory.
            storage = tensor.untyped_storage()
            if not tensor.is_meta and storage.data_ptr():
                yield storage
        return
    for part in parts:
        if isinstance(part, Tensor):
            yield from storages(part)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module itself, without what `torch.compile` puts around it."""
    while isinstance(module, eval_frame.OptimizedModule):
        module = module._orig_mod
    return module


def name_modules(roots: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Name roots by their classes. Only the largest root's children go without that prefix."""
    paths: dict[nn.Module, str] = {}
    for root in sorted(map(unwrapped, roots), key=count_parameters, reverse=True):
        members = {
            _traceable(".".join(part for part in path.split(".") if part != "_orig_mod")): module
            for path, module in root.named_modules()
            if module is unwrapped(module) and module is not root and module not in paths
        }
        taken = set(paths.values() or members)
        name = class_name = _traceable(type(root).__name__)
        copies = 1
        while name in taken:
            copies += 1
            name = f"{class_name}_{copies}"
        prefix = f"{name}." if paths else ""
        paths[root] = name
        paths.update({module: prefix + path for path, module in members.items()})
    return {path: module for module, path in paths.items()}


def count_parameters(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def _traceable(name: str) -> str:
    return quote(name, safe=_KEPT_IN_TRACES)


class _Marker(Watcher):
    def __init__(self, discovered: Discovered) -> None:
        self._modules = discovered.modules  # Keeps the ids below in use.
        self._marks = {id(module): MODULE_PREFIX + path for path, module in self._modules.items()}

    def module_call(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        mark = self._marks.get(id(unwrapped(module)))
        if mark is None:
            return call()
        # What `record_function` does, without its two trips through the dispatcher.
        handle = _record_function_with_args_enter(mark)
        try:
            return call()
        finally:
            _record_function_with_args_exit(handle)


class _Finder(Watcher):
    def __init__(self) -> None:
        # Weak, since a module made for one call, as in `nn.MSELoss()(a, b)`, has no lasting path.
        self._called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: dict[int, Optimizer] = {}
        self._hook = register_optimizer_step_pre_hook(self._note)
        self.saw_compiled = False

    def close(self) -> None:
        self._hook.remove()

    def module_call(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        self._note(module)
        return call()

    @contextmanager
    def compiled_region(self, region: Region) -> Iterator[None]:
        """Calls cannot be seen in there, so take what the function refers to."""
        self.saw_compiled = True
        function = region.function
        referred = [getattr(function, "__self__", None), *tree_leaves(region.args)]
        if inspect.isfunction(function):
            with suppress(ValueError):  # A closure's variable may not be assigned yet.
                variables = inspect.getclosurevars(function)
                referred += [*variables.nonlocals.values(), *variables.globals.values()]
        for value in referred:
            self._note(value)
        self._hook.remove()  # A compiled optimizer guards on its hooks.
        try:
            yield
        finally:
            self._hook = register_optimizer_step_pre_hook(self._note)

    def _note(self, used: object, *_: object) -> None:
        if isinstance(used, nn.Module):
            self._called[id(unwrapped(used))] = unwrapped(used)
        elif isinstance(used, Optimizer):
            self._optimizers[id(used)] = used

    def conclude(self) -> tuple[dict[str, nn.Module], list[Optimizer]]:
        live = [item for item in gc.get_objects() if issubclass(type(item), (nn.Module, Optimizer))]
        # An object whose constructor failed may have neither `_modules` nor `param_groups`.
        modules = [m for m in live if "_modules" in vars(m) and m is unwrapped(m)]
        # The compiler's graphs hold the user's parameters too.
        modules = [m for m in modules if not isinstance(m, torch.fx.GraphModule)]
        optimizers = [o for o in live if "param_groups" in vars(o)]

        used = list(self._called.values())
        if self.saw_compiled:
            trained = set(map(id, _optimized(self._optimizers.values())))
            used += [m for m in modules if not trained.isdisjoint(map(id, m.parameters(False)))]
        named = name_modules(_roots(used, modules))

        # Under gradient accumulation, or with two optimizers, one may sit this step out.
        held = {id(tensor) for _, tensor in _named_tensors(named, nn.Module.named_parameters)}
        idle = {id(o): o for o in optimizers if not held.isdisjoint(map(id, _optimized([o])))}
        return named, list((self._optimizers | idle).values())


def _roots(used: list[nn.Module], live: list[nn.Module]) -> list[nn.Module]:
    """The outermost modules used, or the smallest module that holds several of them.

    The second is a model driven through a method, as in `model.generate(x)`: it is never called.
    """
    roots = _outermost(used)
    if len(roots) > 1:
        for contents in sorted((list(module.modules()) for module in live), key=len):
            held = set(contents).intersection(roots)
            if len(held) > 1:
                roots = [*(root for root in roots if root not in held), contents[0]]
    return roots


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    outermost = dict.fromkeys(modules)
    for module in modules:
        if module in outermost:
            for member in module.modules():
                if member is not module:
                    outermost.pop(member, None)
    return list(outermost)


def _optimized(optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]


def _named_tensors(
    modules: dict[str, nn.Module], members: Callable[..., Iterator[tuple[str, Tensor]]]
) -> Iterator[tuple[str, Tensor]]:
    seen = set()
    for path, module in modules.items():
        for name, tensor in members(module, recurse=False):
            if id(tensor) not in seen and not nn.parameter.is_lazy(tensor):
                seen.add(id(tensor))
                yield f"{path}.{name}", tensor


def _held_tensors(discovered: Discovered) -> Iterator[tuple[Role, str, Tensor]]:
    parameters = discovered.parameters()
    for name, parameter in parameters.items():
        yield "parameters", name, parameter
        if parameter.is_leaf and parameter.grad is not None:
            yield "gradients", f"{name}.grad", parameter.grad
    for name, buffer in _named_tensors(discovered.modules, nn.Module.named_buffers):
        yield "buffers", name, buffer
    names = {id(parameter): name for name, parameter in parameters.items()}
    for optimizer in discovered.optimizers:
        for parameter, state in optimizer.state.items():
            owner = names.get(id(parameter), type(optimizer).__name__)
            for key, value in state.items() if isinstance(state, dict) else [("state", state)]:
                for leaf in tree_leaves(value):
                    if isinstance(leaf, Tensor):
                        yield "optimizer", f"{owner}.{key}", leaf
