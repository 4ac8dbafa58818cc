"""Counts the parameters and arithmetic of one step, per module and in total."""

import dataclasses
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._C._autograd import _get_sequence_nr
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tracekit.marks import PHASE_PREFIX
from tracekit.record.model import formulas
from tracekit.record.model.calls import Region, Watcher, watching
from tracekit.record.model.formulas import Work
from tracekit.record.model.modules import Discovered, unwrapped
from tracekit.scenario import marking_phases
from tracekit.store.case import Cost, ModelCost

COMPILED_REGION = "torch.compile (fused kernels)"

_SETTINGS_THAT_HIDE_PRODUCTS = (
    "triton.cudagraphs",
    "max_autotune",
    "max_autotune_gemm",
    "cpp_wrapper",
    "freezing",
)
_NOT_THE_MODEL = (
    "Optimizer.",
    "enumerate(DataLoader)",
    f"{PHASE_PREFIX}optimizer",
    f"{PHASE_PREFIX}data",
)


def count_cost(
    step: Callable[[], object], discovered: Discovered, ignore: tuple[type[nn.Module], ...] = ()
) -> ModelCost:
    """Run `step` once and count it. Compiled code is run eagerly, and stays as it was."""
    with torch.compiler.set_stance("force_eager"), counting_cost(discovered, ignore) as cost:
        step()
    return cost


@contextmanager
def counting_cost(
    discovered: Discovered, ignore: tuple[type[nn.Module], ...] = ()
) -> Iterator[ModelCost]:
    """Count a step that someone else runs, as it is. The result is filled in on leaving.

    Modules of the types in `ignore` add neither parameters nor arithmetic.
    """
    cost = ModelCost(parameters=0, trainable_parameters=0)
    ledger = _Ledger(discovered, ignore)
    with marking_phases(), watching(ledger), _Dispatch(ledger):
        yield cost
    for name, value in msgspec.structs.asdict(ledger.cost()).items():
        setattr(cost, name, value)


@dataclasses.dataclass(frozen=True)
class _Owners:
    """The modules that some work is charged to."""

    paths: frozenset[str] = frozenset()
    ignored: bool = False


class _Ledger(Watcher):
    """Decides whose work an operator is, and adds it up. The path None stands for the step."""

    def __init__(self, discovered: Discovered, ignore: tuple[type[nn.Module], ...]) -> None:
        self._discovered = discovered
        self._ignore = ignore
        self._lineage = _lineages(discovered.modules)
        self._calls: dict[int, list[_Owners]] = defaultdict(list)
        self._tag = object()
        self._macs: Counter[tuple[str | None, bool]] = Counter()
        self._elementwise: Counter[tuple[str | None, bool]] = Counter()
        self._uncounted: Counter[str] = Counter()
        self._called: set[str | None] = set()
        self._parameters: dict[int, Tensor] = {}
        self._saw_backward = False
        self._blind = False
        self._outside_the_model: list[bool] = []

    @property
    def _stack(self) -> list[_Owners]:
        return self._calls[threading.get_ident()]

    def module_call(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        caller = self._stack[-1] if self._stack else _Owners()
        module = unwrapped(module)
        owners = _Owners(
            caller.paths | self._lineage.get(id(module), frozenset()),
            caller.ignored or isinstance(module, self._ignore),
        )
        self._called |= owners.paths
        first_node = _get_sequence_nr()
        self._stack.append(owners)
        try:
            result = call()
        finally:
            self._stack.pop()
        self._claim_nodes(result, range(first_node, _get_sequence_nr()), owners)
        return result

    @contextmanager
    def compiled_region(self, region: Region) -> Iterator[None]:
        """Compiled code still calls torch for products, convolutions and attention, as a rule."""
        self._uncounted[COMPILED_REGION] += 1
        # Before torch had this method, any dispatch mode made compiled code fall back to eager.
        can_watch = hasattr(TorchDispatchMode, "ignore_compile_internals")
        self._blind |= not can_watch or any(map(region.settings.get, _SETTINGS_THAT_HIDE_PRODUCTS))
        with nullcontext() if can_watch else _disable_current_modes():
            yield

    def _claim_nodes(self, result: object, numbers: range, owners: _Owners) -> None:
        """Tag the autograd nodes that a call made, unless a call inside it already has."""
        pending: list[Any] = [tensor.grad_fn for tensor in tensors_in(result)]
        seen = set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and node._sequence_nr() in numbers:
                seen.add(node)
                node.metadata.setdefault(self._tag, owners)
                pending += [source for source, _ in node.next_functions]

    def follow_annotations(self, operator: OpOverload, args: formulas.Args) -> None:
        if "enter" in operator.name():
            self._outside_the_model.append(args[0].startswith(_NOT_THE_MODEL))
        elif self._outside_the_model:
            self._outside_the_model.pop()

    def charge(self, name: str, args: formulas.Args, work: Work | None) -> None:
        node: Any = torch._C._current_autograd_node()
        backward = node is not None
        if self._stack:
            owners = self._stack[-1]
        else:
            owners = node.metadata.get(self._tag, _Owners()) if backward else _Owners()
        self._saw_backward |= backward
        self._called.add(None)
        tensors = list(tensors_in(args))
        if owners.ignored or (not backward and self._is_bookkeeping(tensors, work)):
            return
        if not backward and not owners.paths:  # In a module these could be FSDP's gathered copies.
            self._parameters |= {id(t): t for t in tensors if isinstance(t, nn.Parameter)}
        if work is None:
            self._uncounted[name] += 1
            return
        for path in (None, *owners.paths):
            self._macs[path, backward] += work.macs
            self._elementwise[path, backward] += work.elementwise

    def _is_bookkeeping(self, tensors: list[Tensor], work: Work | None) -> bool:
        """Loading data, or clipping and applying gradients. An optimizer's closure is neither."""
        if self._stack or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
            return False
        by_hand = self._saw_backward and not (work and work.macs)
        return by_hand or any(self._outside_the_model)

    def cost(self) -> ModelCost:
        modules = self._discovered.modules
        left_out = {
            id(parameter)
            for module in modules.values()
            if isinstance(module, self._ignore)
            for parameter in module.parameters()
        }
        everything = {id(p): p for p in self._discovered.parameters().values()} | self._parameters
        return ModelCost(
            **msgspec.structs.asdict(self._cost(None, everything.values(), left_out)),
            modules={
                path: self._cost(path, module.parameters(), left_out)
                for path, module in modules.items()
            },
            uncounted_operators=dict(self._uncounted.most_common()),
        )

    def _cost(self, path: str | None, held: Iterable[Tensor], left_out: Collection[int]) -> Cost:
        parameters = [p for p in held if id(p) not in left_out and not nn.parameter.is_lazy(p)]
        cost = Cost(
            parameters=sum(p.numel() for p in parameters),
            trainable_parameters=sum(p.numel() for p in parameters if p.requires_grad),
        )
        all_hidden = COMPILED_REGION in self._uncounted and not self._macs[None, False]
        if path in self._called and not self._blind and not all_hidden:
            cost.forward_macs = self._macs[path, False]
            cost.forward_flops = 2 * cost.forward_macs + self._elementwise[path, False]
            if self._saw_backward:
                cost.backward_macs = self._macs[path, True]
                cost.backward_flops = 2 * cost.backward_macs + self._elementwise[path, True]
        return cost


class _Dispatch(TorchDispatchMode):
    """Runs every operator untouched, and tells the ledger of it.

    `FlopCounterMode` itself would swap some operators for decompositions that round differently.
    """

    supports_higher_order_operators = True

    def __init__(self, ledger: _Ledger) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ledger = ledger

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        formula = None
        if isinstance(func, OpOverload):
            if any(map(_dispatches_itself, types)):
                return NotImplemented  # The subclass comes back with its work on plain tensors.
            formula = formulas.formula_for(func)
            if func.namespace == "profiler":
                self._ledger.follow_annotations(func, args)
            elif formula is None and _runs_as_its_parts(func, args):
                with self:
                    return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        out = func(*args, **kwargs)
        work = None
        with suppress(Exception):  # A formula that does not fit must not stop the user's step.
            work = (
                formula(args, out) if formula else formulas.registered_work(func, args, kwargs, out)
            )
        if work is None and not formulas.has_floats(args, out):
            work = Work()
        self._ledger.charge(func.name().partition(".")[0], args, work)
        return out


def _dispatches_itself(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and kind is not FakeTensor


def _runs_as_its_parts(operator: OpOverload, args: formulas.Args) -> bool:
    """Under `inference_mode`, operators such as `linear` arrive whole."""
    if not formulas.is_composite(operator):
        return False
    tensors = list(tensors_in(args))
    if any(t.is_nested or t.is_mkldnn or t.is_quantized for t in tensors):
        return False
    backends = {DispatchKey.CUDA if tensor.is_cuda else DispatchKey.CPU for tensor in tensors}
    return not any(map(operator.has_kernel_for_dispatch_key, backends))


def _lineages(modules: dict[str, nn.Module]) -> dict[int, frozenset[str]]:
    """For each module, its own path and those of the modules that every route to it passes.

    Calls alone would miss containers such as ModuleList, and the callers of a recomputed block.
    """
    paths = {id(module): path for path, module in modules.items()}
    lineages: dict[int, frozenset[str]] = {}

    def visit(module: nn.Module, above: frozenset[str]) -> None:
        key = id(unwrapped(module))
        lineage = above | {paths[key]} if key in paths else above
        known = lineages.get(key)
        if known is None or not known <= lineage:
            lineages[key] = lineage if known is None else known & lineage
            for child in unwrapped(module).children():
                visit(child, lineages[key])

    for module in modules.values():
        if id(module) not in lineages:
            visit(module, frozenset())
    return lineages


def tensors_in(result: object) -> Iterator[Tensor]:
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from tensors_in([getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)])
