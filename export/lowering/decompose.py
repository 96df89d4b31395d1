"""Rewrites the ops that we lack in terms of those that we have.

Each call is decomposed alone: equal calls share one expansion, an unsupported call does not affect
the others, and strides play no part. Torch's `run_decompositions` is several times slower, so it
runs only where it is needed, chiefly for functionalization.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _get_decomp_for_cia, _is_cia_op
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from delegate.export.lowering import strides
from delegate.export.lowering.aliasing import UNDECLARED_VIEWS, aliases_as_views, unused_ties_cut
from delegate.export.lowering.convert import where
from delegate.export.lowering.prims import PRIMS
from delegate.export.memory import storage_key
from delegate.export.names import aten, is_native
from delegate.export.torch_compat.loops import AS_WHILE_LOOPS
from delegate.export.torch_compat.patches import patched, quietly
from delegate.export.torch_compat.recurrent import RECURRENT, any_length
from delegate.schema.errors import UnsupportedError

Rule = Callable[..., Any]
# For a node: the graph that replaces it, whose placeholders are its `all_input_nodes`.
Expansions = dict[fx.Node, fx.Graph]

# With one of these set, a norm updates its statistics, though its schema does not say so.
_TRAINING_FLAGS = ("training", "use_input_stats")
_LAYERS = (aten.batch_norm, aten.conv1d, aten.conv2d, aten.conv3d, aten.group_norm, aten.linear)

# This op has no result, so torch 2.11 takes it for dead code, and a singular matrix then gives NaN.
fx.node.has_side_effect(aten._linalg_check_errors.default)


@patched()
def decompose(program: ExportedProgram) -> tuple[ExportedProgram, Expansions]:
    """A functional program that, once expanded, has our own ops and Core ATen for the rest."""
    if not any(map(_needs_whole_graph, program.graph.nodes)):
        expansions = _expand_to_core(program.graph)
        if expansions is not None:
            return program, expansions
    table = torch.export.default_decompositions().materialize()
    for op in RECURRENT:  # left whole, for our own rules below
        del table[op]
    try:
        with (
            any_length(),
            quietly(),
            aliases_as_views(program.graph),
            unused_ties_cut(program),
            patched(AS_WHILE_LOOPS),
        ):
            program = program.run_decompositions(_without_native(table))
            if program.graph_signature.input_tokens:  # effect tokens only order the assertions
                program = _remove_effect_tokens(program)
    except Exception as error:
        cause = str(error)
        if "expected compiled_fn to be GraphModule" in cause:
            cause = (
                f"it writes a buffer or input whose memory another shares{_write(program, True)}"
            )
        elif "is mutated in the forward method" in cause:
            cause += _write(program, False)
        raise UnsupportedError(f"torch cannot decompose the model: {cause}") from error
    return program, _expand_to_core(program.graph) or {}


@patched()
def expand_further(node: fx.Node) -> fx.Graph | None:
    """A decomposition of a call that the GPU does not support, if torch has one."""
    op = node.target
    if not isinstance(op, OpOverload) or node.meta.get("unbacked_bindings"):
        return None
    rule = RECURRENT.get(op) or decomposition_table.get(op) or _composite_rule(op)
    graph = _trace(node, rule) if rule else None
    return None if graph is None or graph.find_nodes(op="call_function", target=op) else graph


def _write(program: ExportedProgram, shared: bool) -> str:
    """The line of the first write to shared memory, or else to a constant, to end a message."""
    placeholders = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    )
    owners: dict[Any, list[InputSpec]] = {}
    for node, spec in placeholders:
        if (key := _storage(node)) is not None:
            owners.setdefault(key, []).append(spec)
    for node in program.graph.nodes:
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable and node.args:
            specs = owners.get(_storage(node.args[0]), [])
            if shared and len(specs) > 1:
                return (
                    f": {' and '.join(spec.target or spec.arg.name for spec in specs)}{where(node)}"
                )
            if not shared and any(spec.kind == InputKind.CONSTANT_TENSOR for spec in specs):
                return where(node)
    return ""


def _storage(node: Any) -> Any:
    x = getattr(node, "meta", {}).get("val")
    return storage_key(x) if isinstance(x, torch.Tensor) and torch._C._has_storage(x) else None


def _needs_whole_graph(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        is_subclass = is_traceable_wrapper_subclass(node.meta.get("val"))
        is_vmap = str(getattr(op, "__module__", "")).startswith("torch._functorch")
        return is_subclass or is_vmap or isinstance(op, HigherOrderOperator)
    if op in strides.READERS:  # only functionalization shows which earlier calls are views
        return True
    if op._schema.is_mutable and not _writes_a_temporary(node):
        return True
    given = zip(op._schema.arguments, node.args)
    if any(arg.name in _TRAINING_FLAGS and value for arg, value in given):
        return True
    return bool(node.meta.get("unbacked_bindings")) and not is_native(op)


def _writes_a_temporary(node: Any) -> bool:
    """Whether an in-place call, such as a ReLU's, writes memory that only its own result sees."""
    written = [arg.name for arg in node.target._schema.arguments if arg.is_write]
    if written != ["self"] or torch.Tag.pointwise not in node.target.tags:
        return False
    source = node.args[0]
    op = source.target
    readers = [user for user in source.users if user.target is not aten.sym_size.int]
    if readers != [node] or not isinstance(op, OpOverload) or op.is_view:
        return False
    if op in UNDECLARED_VIEWS:
        return False
    # A composite op may hand its argument back, whatever its schema says. In a chain of in-place
    # calls, the first one decides.
    return not _is_cia_op(op) or op.overloadpacket in _LAYERS


def _expand_to_core(graph: fx.Graph) -> Expansions | None:
    expansions: Expansions = {}
    known: dict[str, fx.Graph | None] = {}
    for node in graph.nodes:
        op = node.target
        if not isinstance(op, OpOverload) or is_native(op):
            continue
        rule = _core_rules().get(op) or _composite_rule(op)
        if op._schema.is_mutable:
            rule = functools.partial(_on_a_copy, op)
        if rule:
            key = _signature(node)
            expansion = known[key] = known.get(key) or _trace(node, rule)
            if expansion is None:
                return None
            expansions[node] = expansion
    return expansions


def _on_a_copy(op: OpOverload, written: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(written.clone(), *args, **kwargs)


def _signature(node: fx.Node) -> str:
    """Equal for calls that have the same expansion."""

    def describe(source: fx.Node) -> Any:
        traced = source.meta["val"]
        form = (traced.dtype, traced.shape) if isinstance(traced, torch.Tensor) else traced
        return node.all_input_nodes.index(source), form

    return repr((node.target, fx.map_arg((node.args, node.kwargs), describe)))


def _trace(node: fx.Node, rule: Rule) -> fx.Graph | None:
    """The graph of `rule` on the node's arguments; None if the rule refuses them."""

    def call(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        result = rule(*args, **kwargs)
        if result is NotImplemented:  # the rule leaves this form as it is
            result = node.target(*args, **kwargs)  # type: ignore[operator]
        return list(result) if isinstance(result, tuple) else result

    traced = [source.meta["val"] for source in node.all_input_nodes]
    fake_mode = detect_fake_mode([*traced, node.meta.get("val")])
    if fake_mode is None:
        return None
    try:
        with fake_mode, enable_python_dispatcher(), torch.no_grad():
            examples = pytree.tree_map_only(torch.Tensor, lambda x: x.new_empty(x.shape), traced)
            functional = dispatch_functionalize(call, FunctionalTensorMode())
            graph = make_fx(functional, _core_rules())(*examples).graph
    except Exception:  # torch's rules refuse many forms, each in its own way
        return None
    graph.eliminate_dead_code()
    return graph


def _composite_rule(op: OpOverload) -> Rule | None:
    return _get_decomp_for_cia(op) if _is_cia_op(op) else None


@functools.cache
def _core_rules() -> dict[Any, Rule]:
    return _without_native(core_aten_decompositions().materialize() | PRIMS | RECURRENT)


def _without_native(table: dict[Any, Rule]) -> dict[Any, Rule]:
    return {op: rule for op, rule in table.items() if not is_native(op)}
