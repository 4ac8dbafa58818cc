"""The parameters and arithmetic of one step, per module and in total, from its trace."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from urllib.parse import unquote

import numpy as np
from torch import Tensor, nn

from tracekit.analysis.arithmetic.counting import (
    COMPILED_CALLS,
    Counted,
    count_work,
    passes,
)
from tracekit.analysis.attribution import Attribution
from tracekit.analysis.kernel_names import KernelClass
from tracekit.analysis.module_tree import ModuleTree, find_modules
from tracekit.record.internals import is_constructed, unwrapped
from tracekit.record.model.modules import Discovered
from tracekit.record.model.registered import look_up
from tracekit.record.objects import live_instances
from tracekit.store.case import Cost, ModelCost
from tracekit.trace import arrays
from tracekit.trace.arrays import Array
from tracekit.trace.kinds import Kind
from tracekit.trace.table import Trace

Layers = tuple[type[nn.Module], ...]

_PRODUCT_KERNELS = (KernelClass.MATRIX_PRODUCT, KernelClass.CONVOLUTION, KernelClass.ATTENTION)
# What Inductor calls in place of torch's products once weights are frozen.
_PACKED_PRODUCTS = ("mkldnn::", "mkl::", "onednn::")


def parameter_counts(
    discovered: Discovered, ignore: Layers = (), others: Iterable[Tensor] = ()
) -> ModelCost:
    """The cost with its arithmetic unknown. `others` are parameters that nothing found holds."""
    ignored = (module for module in discovered.modules.values() if isinstance(module, ignore))
    left_out = {id(parameter) for module in ignored for parameter in module.parameters()}

    def counts(held: Iterable[Tensor]) -> dict[str, int]:
        kept = [p for p in held if id(p) not in left_out and not nn.parameter.is_lazy(p)]
        return {
            "parameters": sum(p.numel() for p in kept),
            "trainable_parameters": sum(p.numel() for p in kept if p.requires_grad),
        }

    return ModelCost(
        **counts([*discovered.parameters().values(), *others]),  # type: ignore[arg-type]
        modules={path: Cost(**counts(m.parameters())) for path, m in discovered.modules.items()},
    )


def count_cost(trace: Trace, discovered: Discovered, ignore: Layers = ()) -> ModelCost:
    """A typical step's cost, from a trace with details, shapes and module marks.

    Modules of the types in `ignore` add neither parameters nor arithmetic.
    """
    events = Attribution(trace)
    counted = count_work(events, look_up)
    if counted is None:
        return parameter_counts(discovered, ignore)
    tree = find_modules(events)
    module = tree.of_host if tree else np.full(len(trace.host), -1)
    forward, backward = passes(events)
    step = _typical_step(events, counted, forward | backward)
    in_step = events.steps.steady_at(trace.host.start) == step
    ran = in_step & (forward | backward) & (trace.host.kind >= Kind.OPERATOR)
    owners = _owners(tree, discovered, ignore)
    charged = ran & np.array([paths is not None for paths in owners])[module]

    used = _shapes_used(trace, ran & forward & (module < 0))
    cost = parameter_counts(discovered, ignore, _parameters_shaped(used, discovered))
    cost.uncounted_operators = counted.unknown_calls(charged[counted.rows])
    if not ran.any() or _hides_products(events, counted, ran, discovered):
        return cost

    called = {None, *_called(tree, events, step, discovered)}
    for name, rows in {"forward": forward, "backward": backward}.items():
        if name == "forward" or (ran & rows).any():
            totals = _totals(counted, module, charged & rows, owners)
            for path in called:
                # Where all the work is of an unknown size, 0 would be a claim.
                if totals[path]["flops"] or not totals[path]["uncounted"]:
                    owner = cost if path is None else cost.modules[path]
                    setattr(owner, f"{name}_macs", totals[path]["macs"])
                    setattr(owner, f"{name}_flops", totals[path]["flops"])
    return cost


def _typical_step(events: Attribution, counted: Counted, is_work: Array) -> int:
    """The steady step with the median FLOPs. Of two, the lesser is taken."""
    host, count = events.trace.host, max(events.steps.count, 1)
    flops = np.where(is_work, np.nan_to_num(counted.flops(len(host))), 0)
    per_step = np.bincount(events.steps.steady_at(host.start) + 1, flops, count + 1)[1:]
    return int(np.argsort(per_step, kind="stable")[(count - 1) // 2])


def _hides_products(
    events: Attribution, counted: Counted, ran: Array, discovered: Discovered
) -> bool:
    """Whether CUDA graphs or compiled code run products that torch's operators do not show."""
    trace, host = events.trace, events.trace.host
    if (ran & trace.named(host, "GraphLaunch$")).any():
        return True
    compiled = ran & host.within(events.starting(COMPILED_CALLS))
    if not compiled.any():
        return False
    if discovered.hides_products:
        return True
    seen = np.zeros(len(host), bool)
    seen[counted.rows] = ~counted.is_unknown
    launches = trace.device.launch[np.isin(events.kernel_class, _PRODUCT_KERNELS)]
    generated = arrays.at(compiled & ~host.within(seen), launches, False).any()
    packed = (compiled & events.starting(_PACKED_PRODUCTS)).any()
    macs = np.nansum(counted.each(lambda work: work.macs)[ran[counted.rows]])
    return bool(generated or packed or not macs)


def _owners(
    tree: ModuleTree | None, discovered: Discovered, ignore: Layers
) -> list[frozenset[str] | None]:
    """The paths that each of the tree's modules charges, or None if it is ignored.

    The last entry, which -1 picks, is for work outside modules.
    """
    by_label = {unquote(path): module for path, module in discovered.modules.items()}
    lineages = _lineages(discovered.modules)
    owners: list[frozenset[str] | None] = []
    for label, caller in zip(tree.paths, tree.parent, strict=True) if tree else ():
        above, module = owners[caller] if caller >= 0 else frozenset(), by_label.get(label)
        if above is None or isinstance(module, ignore):
            owners.append(None)
        else:
            owners.append(above | lineages.get(id(module), frozenset()))
    return [*owners, frozenset()]


def _called(
    tree: ModuleTree | None, events: Attribution, step: int, discovered: Discovered
) -> set[str]:
    if tree is None:
        return set()
    numbers = tree.calls.name[events.steps.steady_at(tree.calls.start) == step]
    owners = _owners(tree, discovered, ())
    return {path for number in set(numbers.tolist()) for path in owners[number] or ()}


def _totals(
    counted: Counted, module: Array, wanted: Array, owners: list[frozenset[str] | None]
) -> dict[str | None, Counter[str]]:
    """Exact sums by path, with None for the whole step."""
    chosen = wanted[counted.rows]
    pairs = np.stack([module[counted.rows[chosen]], counted.place[chosen]], axis=1)
    distinct, repeats = np.unique(pairs, axis=0, return_counts=True)
    totals: dict[str | None, Counter[str]] = defaultdict(Counter)
    for (number, place), calls in zip(distinct.tolist(), repeats.tolist(), strict=True):
        work = counted.distinct[place].work
        figures = {"macs": work.macs * calls, "flops": work.flops * calls} if work else None
        for path in (None, *(owners[number] or ())):
            totals[path].update(figures or {"uncounted": calls})
    return totals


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


def _shapes_used(trace: Trace, wanted: Array) -> Counter[tuple[int, ...]]:
    """How often the outermost of these operators were given a tensor of each shape."""
    rows = trace.host.outermost(wanted & (trace.host.kind == Kind.OPERATOR))
    rows = rows[~trace.named(trace.host, "_like$")[rows]]  # These only borrow a shape.
    used: Counter[tuple[int, ...]] = Counter()
    for detail, calls in Counter(trace.host.detail[rows].tolist()).items():
        arguments = trace.detail(detail)
        for shape, dtype in zip(
            arguments.get("Input Dims", ()), arguments.get("Input type", ()), strict=False
        ):
            for each in shape if dtype == "TensorList" else [shape]:
                if each:
                    used[tuple(each)] += calls
    return used


def _parameters_shaped(used: Counter[tuple[int, ...]], discovered: Discovered) -> list[Tensor]:
    """The parameters that a step uses bare, with no module or optimizer to name them.

    A trace has shapes and no identities, so they are sought among live objects by their shapes.
    """
    known = discovered.parameters().values()
    if not used:
        return []
    live = live_instances(nn.Module, nn.Parameter)
    taken = set(map(id, known))
    for module in live:
        if isinstance(module, nn.Module) and is_constructed(module):
            taken.update(map(id, module.parameters(recurse=False)))
    found: list[Tensor] = []
    for item in live:
        bare = isinstance(item, nn.Parameter) and id(item) not in taken
        if bare and not nn.parameter.is_lazy(item) and used[tuple(item.shape)] > 0:
            used[tuple(item.shape)] -= 1
            found.append(item)
    return found
