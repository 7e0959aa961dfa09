"""A client written from docs/protocol.md and docs/wire-formats.md. It imports nothing of Fedling."""

import hashlib
import lzma
import math
import zlib

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec.msgpack import decode, encode

SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
ROWS = 8589934609


def digest(content):
    return hashlib.sha256(content).digest()[:8]


def signed(secret, topic, epoch, message, parts=()):
    body, context = encode([message, list(parts)]), encode(["fedling", 1, topic, epoch, b""])
    kind, content = b"\1\0", context + body
    if message[0] == 4:  # a reply
        kind, content = b"\1\4", encode(["fedling reply", context, message[1], hashlib.sha256(body).digest()])
    return kind + Ed25519PrivateKey.from_private_bytes(secret).sign(content) + body


def verified(frame, key, topic, epoch=b"", session=b""):
    Ed25519PublicKey.from_public_bytes(key).verify(
        frame[2:66], encode(["fedling", 1, topic, epoch, session]) + frame[66:]
    )
    return decode(frame[66:])


def check_card(fleet_key, name, key, card):
    sealing_key, serial, signature = card
    Ed25519PublicKey.from_public_bytes(fleet_key).verify(
        signature, encode(["fedling card", name, key, sealing_key, serial])
    )


def integers(coded, size):
    values, stream = np.zeros(size, np.int64), zlib.decompressobj(-15)
    symbols = stream.decompress(coded[1:])
    bits, at, place = int.from_bytes(stream.unused_data, "little"), 0, -1
    for count, symbol in enumerate(symbols):
        at += -at % 8 if count % 8192 == 0 else 0
        m, d = divmod(symbol, 26)
        fields = []
        for width in (1, d, [0, 0, 1, 2, 3, 4, 5, 6, coded[0]][m]):
            fields.append(bits >> at & (1 << width) - 1)
            at += width
        place += 2**d + fields[1]
        values[place] = (1 - 2 * fields[0]) * (fields[2] + [1, 2, 3, 5, 9, 17, 33, 65, 129][m])
    return values


def step(code):
    return np.float32((4 + code % 4) * 2.0 ** (code // 4 - 2))


class Model:
    def __init__(self, bundle, origin):
        unpacker = lzma.LZMADecompressor(
            lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 2**20}]
        )
        self.bundle = decode(unpacker.decompress(bundle[8:]))
        self.shapes = [shape for _, shape, trainable, *_ in self.bundle[2] if trainable]
        self.sides = [(math.prod(shape[:-1]), shape[-1]) for shape in self.shapes]
        self.matrices = [n for n, side in enumerate(self.sides) if min(side) >= 8]
        self.size, self.parts = sum(map(math.prod, self.shapes)), []
        for n, (rows, columns) in enumerate(self.sides):
            height = max(math.ceil(1024 / columns), math.ceil(rows / 64)) if n in self.matrices else rows
            self.parts += [min(height, rows - start) * columns for start in range(0, rows, height)]
        self.blocks = len(self.parts)
        for rows, columns in (self.sides[n] for n in self.matrices):
            rank = min(16, min(rows, columns) // 2)
            self.parts += [rank * rows, *[columns] * rank]
        self.codes, self.levels = np.zeros(len(self.parts), np.int64), np.zeros(sum(self.parts), np.int64)

        seed, drawn, differences, coded = decode(origin)
        self.origin = self.times_steps(integers(coded, self.size).astype("f4"), differences)
        for n, (centre, half_width) in drawn.items():
            tensor = self.tensors(self.origin)[n]
            stream = hashlib.shake_128(seed + n.to_bytes(4, "little")).digest(2 * tensor.size)
            tensor.flat = np.frombuffer(stream, "<i2") * np.float32(half_width / 32768) + np.float32(centre)

    def tensors(self, vector):
        pieces = np.split(vector, np.cumsum([rows * columns for rows, columns in self.sides]))
        return [piece.reshape(side) for piece, side in zip(pieces, self.sides, strict=False)]

    def times_steps(self, vector, differences):
        for tensor, code in zip(
            self.tensors(vector), np.cumsum([*differences, *[0] * len(self.sides)]), strict=False
        ):
            tensor *= step(code)
        return vector

    def patch(self, content):
        """Returns the model's digest."""
        _, coded, state, _sub_model = decode(content)
        of_codes, of_levels = np.split(integers(coded, len(self.codes) + len(self.levels)), [len(self.codes)])
        parts = np.split(self.levels, np.cumsum(self.parts)[:-1])
        for part, old, new in zip(parts, self.codes, self.codes + of_codes, strict=True):
            part[:] = np.sign(part) * np.ceil(
                np.minimum(abs(part) * float(step(old)) / float(step(new)), 2**22) - 0.5
            )
        self.codes += of_codes
        self.levels += of_levels

        weights = np.concatenate([parts[n].astype("f4") * step(self.codes[n]) for n in range(self.blocks)])
        at = self.blocks
        for n in self.matrices:
            left = parts[at].reshape(-1, self.sides[n][0])
            rights = range(at + 1, at + 1 + len(left))
            total = sum(
                np.outer(row, parts[j]) * 2.0 ** math.ceil(self.codes[j] / 4)
                for row, j in zip(left, rights, strict=True)
            )
            self.tensors(weights)[n][...] += total.astype("f4") * step(self.codes[at])
            at = rights.stop
        self.weights = np.append(weights + self.origin, np.frombuffer(state, "<f4"))
        width = next(width for width in (1, 2, 4) if abs(self.levels).max() < 2 ** (8 * width - 1))
        return digest(
            self.weights.tobytes()
            + self.codes.astype("<i2").tobytes()
            + self.levels.astype(f"<i{width}").tobytes()
        )

    def update(self, coded):
        differences, shifts, _seed, packed = decode(coded)
        ranked = list(zip(self.matrices, shifts, strict=False))
        count = sum(len(of_terms) * sum(self.sides[n]) for n, of_terms in ranked)
        factors, update = np.split(integers(packed, count + self.size).astype(float), [count])
        for n, of_terms in ranked:
            left, right, factors = np.split(factors, len(of_terms) * np.cumsum(self.sides[n]))
            for shift, column, row in zip(
                of_terms, left.reshape(-1, self.sides[n][0]), right.reshape(-1, self.sides[n][1]), strict=True
            ):
                self.tensors(update)[n][...] += np.outer(column, row) / 2**shift
        return self.times_steps(update, differences)

    def run(self, name, rows, *arrays):
        interpreter = Interpreter(model_content=tflite(self.bundle[4][name], self.bundle[6], rows))
        interpreter.allocate_tensors()
        for slot, array in zip(
            interpreter.get_input_details(), [*self.tensors(self.weights), *arrays], strict=True
        ):
            interpreter.set_tensor(slot["index"], np.reshape(array, slot["shape"]).astype(slot["dtype"]))
        interpreter.invoke()
        return [interpreter.get_tensor(slot["index"]) for slot in interpreter.get_output_details()]


def tflite(graph, constants, rows):
    leaves, operators, steps, operands, outputs = graph
    model, subgraph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.buffers, model.operatorCodes = 3, [subgraph], [schema.BufferT()], []
    subgraph.tensors, subgraph.operators, subgraph.outputs = [], [], outputs
    subgraph.inputs = [n for n, leaf in enumerate(leaves) if leaf[0] == 0]

    def sized(numbers):
        return [(a := round(n / ROWS)) * rows + n - a * ROWS for n in numbers]

    def add_tensor(shape, kind, data=None):
        subgraph.tensors.append(tensor := schema.TensorT())
        tensor.shape, tensor.type = sized(shape), getattr(schema.TensorType, kind.upper())
        if data is not None:
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)

    for kind, shape, *rest in leaves:
        if kind == 2:
            data = np.frombuffer(constants[rest[0]], "<f4")
            add_tensor(shape, "float32", data.reshape(rest[1]).transpose(rest[2]) if rest[2] else data)
        else:
            add_tensor(shape, *(("int32", np.array(sized(rest[0]), "<i4")) if kind else rest))
    operands = iter(operands)
    for builtin, arity, shape, options, kind in (operators[index] for index in steps):
        here, operator, code = len(subgraph.tensors), schema.OperatorT(), schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, builtin)
        code.deprecatedBuiltinCode, code.version = (
            min(code.builtinCode, 127),
            1 + (builtin in ("BROADCAST_TO", "DEPTHWISE_CONV_2D")),
        )
        operator.opcodeIndex, operator.outputs = len(model.operatorCodes), [here]
        operator.inputs = [n if (n := next(operands)) >= 0 else here + n for _ in range(arity)]
        wanted = "reducer" if builtin in ("SUM", "REDUCE_MAX") else builtin.replace("_", "").lower()
        if table := next(
            (name for name in vars(schema.BuiltinOptions) if name.lower() == f"{wanted}options"), None
        ):
            operator.builtinOptionsType, operator.builtinOptions = (
                getattr(schema.BuiltinOptions, table),
                getattr(schema, f"{table}T")(),
            )
            vars(operator.builtinOptions).update(
                zip(list(vars(operator.builtinOptions)), options, strict=False)
            )
        model.operatorCodes.append(code)
        subgraph.operators.append(operator)
        add_tensor(shape, kind)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def simplest_update(update, coarseness, rng):
    code = round(4 * math.log2(abs(update).mean())) + coarseness
    levels = np.floor(update / step(code) + rng.random(len(update))).astype(int)
    symbols, bits, at, before = [], 0, 0, -1
    for count, place in enumerate(np.flatnonzero(levels).tolist()):
        at += -at % 8 if count % 8192 == 0 else 0
        magnitude, d = abs(int(levels[place])), (place - before).bit_length() - 1
        m = min((magnitude - 1).bit_length(), 8)
        symbols.append(26 * m + d)
        fields = (
            int(levels[place] < 0),
            place - before - 2**d,
            magnitude - [1, 2, 3, 5, 9, 17, 33, 65, 129][m],
        )
        for value, width in zip(fields, (1, d, [0, 0, 1, 2, 3, 4, 5, 6, 24][m]), strict=True):
            bits, at = bits | value << at, at + width
        before = place
    return encode(
        [
            [code],
            [],
            b"",
            b"\x18" + zlib.compress(bytes(symbols), wbits=-15) + bits.to_bytes(-(-at // 8), "little"),
        ]
    )
