"""Finds the modules and optimizers that steps use, and marks the modules in a trace."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tracekit.marks import BACKWARD_SUFFIX, MODULE_PREFIX
from tracekit.record import internals
from tracekit.record.model.modules import Discovered, name_modules, optimized
from tracekit.record.objects import live_instances
from tracekit.record.watch.activities import Activity, Arguments, Listener
from tracekit.record.watch.regions import referred_to
from tracekit.record.watch.watch import Watch


class ModuleFinder(Listener):
    """Marks each module with a number, since its path is known only once all have been seen."""

    def __init__(self) -> None:
        # Weak, since a module made for one call, as in `nn.MSELoss()(a, b)`, has no lasting path.
        self._marks: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._made = 0
        self._saw_compiled = self._hides_products = self.saw_transform = False

    @contextmanager
    def following(self, watch: Watch) -> Iterator[None]:
        watch.watch_all_modules(True)
        watch.mark_modules(self.mark_of)
        watch.listeners = (self, *watch.listeners)
        try:
            yield
        finally:
            watch.listeners = tuple(other for other in watch.listeners if other is not self)
            watch.mark_modules(None)

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        if activity is Activity.UPDATE:
            self._optimizers[source] = None
        elif activity is Activity.BACKWARD and internals.in_function_transform():
            self.saw_transform = True

    def mark_of(self, module: nn.Module) -> str:
        module = internals.unwrapped(module)
        mark = self._marks.get(module)
        if mark is None:
            self._made += 1
            mark = self._marks[module] = f"{MODULE_PREFIX}#{self._made}"
        return mark

    def compiled_code_began(self, call: internals.CompiledCall) -> None:
        self._saw_compiled = True
        self._hides_products |= call.hides_products
        for used in referred_to(call):
            if isinstance(used, Optimizer):
                self._optimizers[used] = None
            else:
                self.mark_of(used)

    def names(self, discovered: Discovered) -> dict[str, str]:
        """What each mark is to be called in the stored trace."""
        return {
            self._marks[module] + suffix: MODULE_PREFIX + path + suffix
            for path, module in discovered.modules.items()
            if module in self._marks
            for suffix in ("", BACKWARD_SUFFIX)
        }

    def conclude(self) -> Discovered:
        live = live_instances(nn.Module, Optimizer)
        modules = [
            module
            for module in live
            if isinstance(module, nn.Module)
            and internals.is_constructed(module)
            and module is internals.unwrapped(module)
            # The compiler's graphs hold the user's parameters too.
            and not isinstance(module, torch.fx.GraphModule)
        ]
        used, optimizers = list(self._marks), list(self._optimizers)
        if self._saw_compiled:
            trained = set(map(id, optimized(optimizers)))
            used += [m for m in modules if not trained.isdisjoint(map(id, m.parameters(False)))]
        found = Discovered(name_modules(_roots(used, modules)))
        found.compiled, found.hides_products = self._saw_compiled, self._hides_products

        # Under gradient accumulation, or with two optimizers, one may sit these steps out.
        held = set(map(id, found.parameters().values()))
        idle = [
            optimizer
            for optimizer in live
            if "param_groups" in vars(optimizer)
            and optimizer not in optimizers
            and not held.isdisjoint(map(id, optimized([optimizer])))
        ]
        found.optimizers = optimizers + idle
        return found


def discover(step: Callable[[], object]) -> Discovered:
    """Run `step` once, with compiled code run eagerly so that nothing is out of sight."""
    finder = ModuleFinder()
    with internals.compiler_off(), Watch() as watch, finder.following(watch):
        step()
    return finder.conclude()


@contextmanager
def mark_modules(discovered: Discovered) -> Iterator[None]:
    """Annotate each call of a known module with its path. Compiled code is marked as a whole."""
    marks = {module: MODULE_PREFIX + path for path, module in discovered.modules.items()}
    with Watch() as watch:
        watch.mark_modules(lambda module: marks.get(internals.unwrapped(module)))
        yield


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
