from executorch.backends.vulkan.serialization import vulkan_graph_serialize as vulkan
from executorch.exir._serialize._program import deserialize_pte_binary
from formats.sample_methods import chain, exotic_method, step_method, to_bytes


def open_with_executorch(*methods):
    program = deserialize_pte_binary(to_bytes(*methods)).program
    blobs = [blob.data for blob in program.backend_delegate_data]
    return program, [vulkan.flatbuffer_to_vk_graph(vulkan.extract_vk_flatbuffer(b)) for b in blobs]


def test_the_container_and_its_graphs_decode():
    program, graphs = open_with_executorch(step_method(), exotic_method())
    assert [plan.name for plan in program.execution_plan] == ["forward", "exotic"]
    operator = program.execution_plan[0].operators[0]
    assert (operator.name, operator.overload) == ("aten::sum", "dim_IntList")
    assert [call.name for call in graphs[0].chain] == ["aten.linear.default", "aten.clamp.default"]
    weight = graphs[0].values[graphs[0].chain[0].args[1]].value
    assert (weight.dims, graphs[0].constants[weight.constant_id].length) == ([2, 3], 24)
    assert len(graphs) == 7


def test_an_integer_argument_is_a_double_there_too():
    _, (graph,) = open_with_executorch(chain(("aten.mul.Scalar", 1.0), ("aten.select.int", 1, 0)))
    assert graph.values[graph.chain[1].args[1]].value.double_val == 1.0
