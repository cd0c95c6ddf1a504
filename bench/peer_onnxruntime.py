"""ONNX Runtime's GroupQueryAttention, with all layers in one graph."""

from typing import Any

import numpy as np

from bench.cases import Case
from bench.contenders import IsolatedLibrary, Variant, Workload, package_version
from bench.data import Array, allocate, make_inputs, replicate


def layer_names(layer: int) -> tuple[list[str], list[str]]:
    """The operator's inputs and outputs, in its order."""
    inputs = ["q", "new_k", "new_v", f"past_k{layer}", f"past_v{layer}", "last_key", "tokens"]
    return inputs, [f"out{layer}", f"present_k{layer}", f"present_v{layer}"]


def make_buffers(case: Case) -> tuple[dict[str, Array], dict[str, Array]]:
    """The graph's inputs and outputs. Past and present share a buffer, so no cache is copied."""
    data = make_inputs(case)

    def new_tokens(block: Array) -> Array:
        tokens = block[:, -case.queries :].transpose(1, 0, 2).reshape(1, case.queries, -1)
        return tokens.repeat(case.batch, axis=0)

    q = data.q.reshape(case.batch, case.queries, -1)
    new_k, new_v = new_tokens(data.k), new_tokens(data.v)
    keys, values = (replicate(case, block) for block in (data.k, data.v))
    lengths = np.full(case.batch, case.tokens - 1, np.int32), np.array([case.tokens], np.int32)
    out = allocate(q.shape, q.dtype)
    inputs: dict[str, Array] = {}
    outputs: dict[str, Array] = {}
    for layer, (k, v) in enumerate(zip(keys, values, strict=True)):
        input_names, output_names = layer_names(layer)
        inputs.update(zip(input_names, (q, new_k, new_v, k, v, *lengths), strict=True))
        outputs.update(zip(output_names, (out, k, v), strict=True))
    return inputs, outputs


def make_model(case: Case, inputs: dict[str, Array], outputs: dict[str, Array]) -> Any:
    from onnx import helper

    def declare(arrays: dict[str, Array]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]

    nodes = [
        helper.make_node(
            "GroupQueryAttention",
            *layer_names(layer),
            domain="com.microsoft",
            num_heads=case.heads,
            kv_num_heads=case.kv_heads,
        )
        for layer in range(case.layers)
    ]
    graph = helper.make_graph(nodes, "attention", declare(inputs), declare(outputs))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class OnnxRuntime(IsolatedLibrary):
    """In f32."""

    def version(self) -> str:
        package_version(self.name, "onnx")
        return package_version(self.name, "onnxruntime")

    def prepare(self, case: Case, variant: Variant, threads: int) -> Workload:
        import onnxruntime

        inputs, outputs = make_buffers(case)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        model = make_model(case, inputs, outputs).SerializeToString()
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        binding = session.io_binding()
        for bind, arrays in (binding.bind_input, inputs), (binding.bind_output, outputs):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

        def run(_borrowed_by_the_binding: object = (inputs, outputs)) -> None:
            session.run_with_iobinding(binding)

        shape = (case.batch, case.queries, case.heads, -1)
        return Workload(run, lambda: outputs["out0"].reshape(shape))
