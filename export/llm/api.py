"""`export_llm`: from a causal language model of transformers to a program that generates."""

import importlib.util
import operator
import os
import warnings
from typing import Any, Literal

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from delegate.export.api import check_choice
from delegate.export.capture import capture
from delegate.export.half_range import find_wide_calls
from delegate.export.lazy import LazyWeight, address
from delegate.export.llm.routing import fuse_routing, router_weights
from delegate.export.lowering.decompose import decompose
from delegate.export.lowering.partition import partition
from delegate.export.memory import release_free_memory
from delegate.export.quantization.layers import as_layer
from delegate.export.spool import check_room_for_file, spooled_file
from delegate.export.weights import Weights, read_tensors
from delegate.llm.text import Text
from delegate.program import Program
from delegate.schema.errors import InputError, UnsupportedError
from delegate.schema.graph import Argument, Method
from delegate.schema.native.writer import write_methods

_TOKENS_PER_CALL = 512


def export_llm(
    model: torch.nn.Module | str | os.PathLike[str],
    max_context: int = 2048,
    weights: Literal["int8", "int4"] | None = "int4",
    precision: Literal["fp32", "fp16"] = "fp16",
    *,
    tokenizer: Any = None,
    progress: bool | None = None,
) -> Program:
    """Export a causal language model with its cache, for `delegate.llm`. This needs no GPU.

    Args:
        model: A transformers model, which is left as it is, or its folder or hub name; a
            `PeftModel`, or an adapter's folder; or a GGUF file.
        max_context: How many tokens the cache holds.
        weights: How linear and embedding weights are quantized; None leaves them as floats.
            A GGUF file keeps its own quantization.
        precision: "fp16" stores the cache, activations and float weights in half the space.
        tokenizer: A transformers tokenizer, or its folder or hub name, to put in the file.
            By default it is the one beside the model, if there is one.
        progress: Whether to show progress. By default it is shown on a terminal.
    """
    check_choice("precision", precision, ("fp32", "fp16"))
    check_choice("weights", weights, (None, "int8", "int4"))
    if type(max_context) is not int or max_context < 4:
        raise InputError(f"max_context: expected an integer of 4 or more, found {max_context!r}")
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(
            "export_llm needs transformers: install it with `pip install transformers`",
            name="transformers",
        )
    # These import transformers, which takes seconds and which `export` does without.
    from delegate.export.llm.attention import STAND_INS, with_caches
    from delegate.export.llm.calibration import sample_prompt
    from delegate.export.llm.experts import make_experts_quantizable
    from delegate.export.llm.progress import progress_bar
    from delegate.export.llm.recurrent_ops import with_recurrent_states
    from delegate.export.llm.sources import generation_settings, load, stop_ids

    checkpoint, tokenizer, is_gguf = load(model, tokenizer)
    loaded, weights = checkpoint.model, None if is_gguf else weights
    make_experts_quantizable(loaded, may_round=weights is not None)
    spools = any(isinstance(weight, LazyWeight) for weight in loaded.parameters())
    if spools:
        check_room_for_file(_expected_bytes(loaded, weights, precision))
    text = None if tokenizer is None else Text.of(tokenizer)
    with progress_bar("Tracing", progress) as bar:
        traced, capacity, importance = _trace(loaded, max_context, weights == "int4")
        program, expansions = decompose(traced)
        _fix_position_checks(program.graph, capacity)  # after `decompose`, which may rebuild them
        checkpoint.warn_of_gaps(program, {"input_ids"})
        store = Weights([program], precision, weights)
        prompt = sample_prompt(loaded, tokenizer, min(_TOKENS_PER_CALL, capacity))
        ranges = find_wide_calls(program, store, [prompt, torch.zeros(1, dtype=torch.long)])
        _quantize(program, store, importance, bar)
        bar.set_description_str("Writing")
        forward, reports = partition("forward", program, expansions, store, ranges)
        on_host = [f"\n  {op}: {why}" for op, why in dict.fromkeys(reports) if op not in STAND_INS]
        if on_host:
            raise UnsupportedError(f"these ops cannot run on the GPU:{''.join(on_host)}")
        getters: dict[str, list[Argument]] = {
            "get_max_seq_len": [min(_TOKENS_PER_CALL, capacity)],
            "get_max_context_len": [capacity],
            "get_eos_ids": [*stop_ids(loaded, tokenizer)],
            "get_generation_config": [generation_settings(loaded)],
            "use_kv_cache": [True],
        }
        if text is not None:
            getters["get_tokenizer"] = [text.definition]
            getters["get_tokenizer_config"] = [text.config]
        constants = [Method(name, [], [], [], value) for name, value in getters.items() if value]
        pieces = write_methods([with_recurrent_states(with_caches(forward)), *constants])
        bar.reset(total=sum(map(len, pieces)))
        return Program(spooled_file(pieces, bar.update) if spools else memoryview(b"".join(pieces)))


def _trace(
    model: Any, max_context: int, calibrate: bool
) -> tuple[torch.export.ExportedProgram, int, dict[int, torch.Tensor]]:
    """The graph, how many tokens its cache holds, and the importance of the weights' columns."""
    from delegate.export.llm.decoder import Decoder
    from delegate.export.llm.rotary import join_rotations

    name = type(model).__name__
    try:
        with torch.no_grad():
            decoder = Decoder(model, max_context, calibrate)
    except Exception as error:  # a model that departs from the conventions may fail anywhere
        raise UnsupportedError(f"{name} cannot be exported with a cache: {error}") from error
    capacity = decoder.capacity
    if capacity < max_context:
        message = f"the context is {capacity} tokens: {name} cannot be reproduced beyond that"
        warnings.warn(message, stacklevel=3)
    length = torch.export.Dim("tokens", min=1, max=min(_TOKENS_PER_CALL, capacity))
    example = torch.zeros((1, 3), dtype=torch.long), torch.zeros(1, dtype=torch.long)
    try:
        program = capture(decoder, example, None, ({1: length}, None))["forward"]
    except UnsupportedError as error:  # it names our wrapper, which the user has never seen
        raise UnsupportedError(str(error).replace(Decoder.__name__, name, 1)) from error.__cause__
    _fold_maxima(program.graph)
    decoder.check_graph(program.graph)
    join_rotations(program.graph)
    fuse_routing(program.graph)
    return program, capacity, decoder.importance


def _fold_maxima(graph: torch.fx.Graph) -> None:
    """Resolves `max(0, 1 - tokens so far)`, by which a dim of size 1 would seem to vary."""
    for node in graph.find_nodes(op="call_function", target=torch.sym_max):
        floor, other = node.args
        if isinstance(floor, torch.fx.Node):
            floor, other = other, floor
        is_bounded = type(floor) is int and isinstance(other, torch.fx.Node)
        if is_bounded and statically_known_true(other.meta["val"] <= floor):
            node.replace_all_uses_with(floor)


def _fix_position_checks(graph: torch.fx.Graph, capacity: int) -> None:
    """Rewords and corrects the assertions on `input_pos`, which precede the first tensor op."""
    message = f"input_pos: the tokens must lie within the context, at positions 0 to {capacity - 1}"
    for node in graph.nodes:
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor):
            return
        if node.target is torch.ops.aten._assert_scalar.default:
            node.update_arg(1, message)
        elif node.target is operator.le and node.args[1] == capacity - 2:
            # Torch takes the length to be 2 or more, which would shut out the last position.
            node.update_arg(1, capacity - 1)


def _expected_bytes(model: torch.nn.Module, weights: str | None, precision: str) -> int:
    """About the size of the file."""
    bits = {"int4": 5, "int8": 9, None: 16 if precision == "fp16" else 32}[weights]

    def size(weight: torch.Tensor) -> int:
        blocks = weight.source.blocks if isinstance(weight, LazyWeight) else None
        return blocks.data.nbytes * 21 // 20 if blocks else weight.numel() * bits // 8

    return sum(map(size, model.parameters()))


def _quantize(
    program: torch.export.ExportedProgram,
    store: Weights,
    importance: dict[int, torch.Tensor],
    bar: Any,
) -> None:
    """Packs the layers' weights one after another, which is what takes the time."""
    names = program.graph_signature.inputs_to_parameters
    stored = {node: tensor for node, _, tensor in read_tensors(program) if node.name in names}
    for node in stored.keys() & router_weights(program.graph):
        store.spare(stored[node])
    layers = [x for x in map(as_layer, program.graph.nodes) if x and x.weight in stored]
    layers.sort(key=lambda layer: layer.is_embedding)  # a tied one is rounded as the last layer
    bar.set_description_str("Quantizing")
    bar.reset(total=sum(stored[layer.weight].numel() for layer in layers) or 1)
    for layer in layers:
        weight = stored[layer.weight]
        store.packed(weight.t() if layer.is_transposed else weight, importance.get(address(weight)))
        release_free_memory()
        bar.update(weight.numel())
