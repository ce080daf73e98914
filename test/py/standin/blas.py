"""cuBLASLt in NumPy, as its manual defines it: matrices are stored by columns, and D = epilogue(alpha A B + beta C)."""

import ctypes
from dataclasses import dataclass

import numpy as np

from placedc import dtypes
from standin.driver import put
from standin.streams import Failure, require

TYPES = {0: dtypes.FLOAT32, 1: dtypes.FLOAT64, 2: dtypes.FLOAT16, 14: dtypes.BFLOAT16}
COMPUTE_TYPES = {68: dtypes.FLOAT32, 70: dtypes.FLOAT64}
# By kind and number, each attribute's name and the type of its value.
LAYOUT = {5: ("batches", ctypes.c_int32), 6: ("batch_stride", ctypes.c_int64)}
OPERATION = {
    3: ("transpose_a", ctypes.c_int32),
    4: ("transpose_b", ctypes.c_int32),
    7: ("epilogue", ctypes.c_uint32),
    8: ("bias", ctypes.c_uint64),
}
PREFERENCE = {
    1: ("workspace", ctypes.c_uint64),
    3: ("reductions", ctypes.c_uint32),
    **{number: (name, ctypes.c_uint32) for number, name in enumerate("abcd", 5)},
}
BIAS, GELU = 4, 32
NOT_SUPPORTED = 15


@dataclass
class Layout:
    dtype: np.dtype
    rows: int
    columns: int
    stride: int
    batches: int = 1
    batch_stride: int = 0


@dataclass
class Operation:
    dtype: np.dtype
    transpose_a: int = 0
    transpose_b: int = 0
    epilogue: int = 1
    bias: int = 0


@dataclass
class Preference:
    workspace: int = 0
    reductions: int = 7
    a: int = 256  # alignments
    b: int = 256
    c: int = 256
    d: int = 256


class Blas:
    """`refusal` turns down every product: with "no algorithm", or with an error from "heuristic" or "matmul"."""

    def __init__(self, driver):
        self.driver, self.objects, self.refusal = driver, driver.objects, None
        for kind in ("", "MatrixLayout", "MatmulDesc", "MatmulPreference"):
            setattr(self, f"cublasLt{kind}Destroy", driver.destroy)

    def cublasLtCreate(self, handle):
        self.driver.make(handle, self.driver.gpu)

    def cublasLtMatrixLayoutCreate(self, layout, dtype, rows, columns, stride):
        require(stride >= rows > 0 and columns > 0, "a leading dimension is too small")
        self.driver.make(layout, Layout(TYPES[dtype], rows, columns, stride))

    def cublasLtMatmulDescCreate(self, operation, compute, scale):
        require(COMPUTE_TYPES[compute] == TYPES[scale], "the scale has the wrong type")
        self.driver.make(operation, Operation(TYPES[scale]))

    def cublasLtMatmulPreferenceCreate(self, preference):
        self.driver.make(preference, Preference())

    def _set(self, handle, attribute, value, size):
        target = self.objects[handle]
        name, kind = {Layout: LAYOUT, Operation: OPERATION, Preference: PREFERENCE}[type(target)][attribute]
        require(size == ctypes.sizeof(kind), f"{name} has the wrong size")
        setattr(target, name, kind.from_address(value).value)

    cublasLtMatrixLayoutSetAttribute = cublasLtMatmulDescSetAttribute = cublasLtMatmulPreferenceSetAttribute = _set

    def cublasLtMatmulAlgoGetHeuristic(self, handle, operation, a, b, c, d, preference, wanted, results, found):
        """The algorithm takes the preference at its word."""
        require(self.objects[handle] == self.driver.gpu, "the handle belongs to another context")
        self._refuse_at("heuristic")
        # The real one may have nothing for a depth of 1 with a bias.
        op, left = self.objects[operation], self.objects[a]
        is_outer_product = (left.rows if op.transpose_a else left.columns) == 1 and op.epilogue & BIAS
        put(results, preference)
        put(found, int(self.refusal != "no algorithm" and not is_outer_product), ctypes.c_int)

    def cublasLtMatmul(self, handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
        algorithm, workspace, workspace_size, stream = rest
        self._refuse_at("matmul")
        op, gpu = self.objects[operation], self.objects[handle]
        promised = self.objects[ctypes.c_uint64.from_address(algorithm).value]
        require(gpu == self.driver.gpu and workspace % 256 == 0, "a bad handle or workspace")
        require(workspace_size >= promised.workspace, "the workspace is too small")
        require(not (a % promised.a or b % promised.b or c % promised.c or d % promised.d), "a matrix is misaligned")
        require(op.epilogue in (1, BIAS, GELU, BIAS | GELU) and op.bias % 16 == 0, "a bad epilogue")
        alpha, beta = (np.frombuffer(ctypes.string_at(x, op.dtype.itemsize), op.dtype)[0] for x in (alpha, beta))
        places = [(a, a_layout), (b, b_layout), (c, c_layout), (d, d_layout)]
        bias = op.bias  # as it is now

        def work():
            self.driver.require_on(gpu, workspace, workspace_size)
            left, right, addend, result = (self._view(gpu, address, self.objects[x]) for address, x in places)
            require(not np.may_share_memory(result, left) and not np.may_share_memory(result, right), "D overlaps")
            left, right = left.mT if op.transpose_a else left, right.mT if op.transpose_b else right
            require(result.shape == (*left.shape[:2], right.shape[2]) == addend.shape, "the shapes do not agree")
            with np.errstate(all="ignore"):
                x = alpha * (left.astype(op.dtype) @ right.astype(op.dtype))
                x = x + beta * addend.astype(op.dtype) if beta else x
                if op.epilogue & BIAS:
                    x += self._view(gpu, bias, Layout(result.dtype, result.shape[1], 1, 0)).astype(op.dtype)
                if op.epilogue & GELU:
                    x = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
                result[...] = x

        self.driver.stream(stream).add(work)

    def _refuse_at(self, moment):
        if self.refusal == moment:
            raise Failure("not supported", NOT_SUPPORTED)

    def _view(self, gpu, address, layout):
        shape, steps = (layout.batches, layout.rows, layout.columns), (layout.batch_stride, 1, layout.stride)
        strides = [step * layout.dtype.itemsize for step in steps]
        size = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True)) + layout.dtype.itemsize
        self.driver.require_on(gpu, address, size)
        return np.ndarray(shape, layout.dtype, (ctypes.c_char * size).from_address(address), 0, strides)
