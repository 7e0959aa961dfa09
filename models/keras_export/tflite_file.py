"""Finished .tflite files: named for people, and quantized to int8."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.python.optimize.calibrator import Calibrator
from tensorflow.lite.tools import flatbuffer_utils

from ...foundation import FedlingError
from ..flatbuffer import Flatbuffer
from ..graph import Graph
from ..inference import TfliteModel
from ..interpreter import muted_stderr

_SMALLEST_QUANTIZED = 256  # entries
# Full int8 is kept when its error is at most this share of the outputs' own spread.
_INT8_ERROR = 0.1


def _read(file: bytes) -> Any:
    return flatbuffer_utils.convert_bytearray_to_object(bytearray(file))


def _write(model: Any) -> bytes:
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model, extra_buffer=bytes(64)))


def named_file(graph: Graph, constants: Sequence[bytes], inputs: list[str], outputs: list[str]) -> bytes:
    """For one row at a time, with a serving signature."""
    model = _read(Flatbuffer(graph, constants).for_rows(1))
    (subgraph,) = model.subgraphs
    subgraph.name, model.description = b"main", b"Fedling"
    for code in model.operatorCodes:
        code.customCode = None
    for number, tensor in enumerate(subgraph.tensors):
        tensor.name = f"t{number}".encode()
    signature = schema.SignatureDefT()
    signature.signatureKey, signature.inputs, signature.outputs = b"serving_default", [], []
    for listed, names, tensors in (
        (signature.inputs, inputs, subgraph.inputs),
        (signature.outputs, outputs, subgraph.outputs),
    ):
        for name, tensor in zip(names, tensors, strict=True):
            entry = schema.TensorMapT()
            entry.name = subgraph.tensors[tensor].name = name.encode()
            entry.tensorIndex = int(tensor)
            listed.append(entry)
    model.signatureDefs = [signature]
    return _write(model)


def int8_weights(file: bytes) -> bytes:
    """Kernels and embeddings as int8 with a scale for each output channel; arithmetic stays float."""
    model = _read(file)
    (subgraph,) = model.subgraphs
    kinds = schema.BuiltinOperator
    # Which operand holds the weights, and which of its axes the channels.
    layouts = {
        kinds.FULLY_CONNECTED: (1, 0),
        kinds.CONV_2D: (1, 0),
        kinds.DEPTHWISE_CONV_2D: (1, 3),
        kinds.GATHER: (0, 0),
    }
    dequantize = schema.OperatorCodeT()
    dequantize.builtinCode = dequantize.deprecatedBuiltinCode = kinds.DEQUANTIZE
    dequantize.version = 5  # per channel
    added = []
    for operator in subgraph.operators:
        operand, axis = layouts.get(model.operatorCodes[operator.opcodeIndex].builtinCode, (None, 0))
        if operand is None:
            continue
        tensor = subgraph.tensors[number := int(operator.inputs[operand])]
        data = model.buffers[tensor.buffer].data
        if data is None or len(data) < 4 * _SMALLEST_QUANTIZED:
            continue
        values = np.frombuffer(bytes(data), "<f4").reshape(tensor.shape)
        others = tuple(n for n in range(values.ndim) if n != axis)
        peak = np.abs(values).max(others if values.size >= 8 * values.shape[axis] else None, keepdims=True)
        scale = np.where(peak > 1e-30, peak / 127, 1).astype(np.float32)
        stored = schema.TensorT()
        stored.name, stored.shape, stored.type = tensor.name + b"_int8", tensor.shape, schema.TensorType.INT8
        stored.quantization = schema.QuantizationParametersT()
        stored.quantization.scale, stored.quantization.zeroPoint = (
            scale.ravel(),
            np.zeros(scale.size, np.int64),
        )
        stored.quantization.quantizedDimension = axis
        stored.buffer, tensor.buffer = tensor.buffer, 0
        model.buffers[stored.buffer].data = np.round(values / scale).astype(np.int8).ravel().view(np.uint8)
        step = schema.OperatorT()
        step.opcodeIndex, step.inputs, step.outputs = (
            len(model.operatorCodes),
            [len(subgraph.tensors)],
            [number],
        )
        subgraph.tensors.append(stored)
        added.append(step)
    if added:
        model.operatorCodes.append(dequantize)
        subgraph.operators = added + subgraph.operators
    return _write(model)


def full_int8(file: bytes, x: Sequence[np.ndarray]) -> bytes | None:
    """Int8 weights and activations, or None where that would not work or would spoil the outputs."""
    if any(rows.dtype != np.float32 for rows in x):
        return None  # embeddings feed recurrences and wide softmaxes, which int8 activations spoil
    try:
        with muted_stderr():
            quantized = Calibrator(file).calibrate_and_quantize(
                lambda: ([rows[n : n + 1] for rows in x] for n in range(len(x[0]))),
                tf.float32,
                tf.float32,
                allow_float=True,
                resize_input=False,
                disable_per_channel_quantization_for_dense_layers=True,  # tflite-runtime 2.14 lacks it
            )
            found = TfliteModel(bytes(quantized)).predict(*x)
    except (RuntimeError, ValueError, FedlingError):
        return None
    for ours, exact in zip(found, TfliteModel(file).predict(*x), strict=True):
        if not np.sqrt(np.mean((ours - exact) ** 2)) <= _INT8_ERROR * np.sqrt(exact.var(0).mean()):
            return None
    return bytes(quantized)
