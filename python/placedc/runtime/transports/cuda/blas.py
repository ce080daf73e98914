"""Matmuls by cuBLASLt. It thinks in columns, so it computes the transposed product: rhs' x lhs'."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from placedc.errors import PlanError
from placedc.plan.program import GEMM_WORKSPACE, Gemm, Matrix
from placedc.runtime.transports.cuda.gpu import Gpu
from placedc.runtime.transports.cuda.library import CudaError, Declarations, Library

CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF = 0, 1, 2, 14
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F = 68, 70  # the first never uses TF32
CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB = 3, 4
CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_MATMUL_DESC_BIAS_POINTER = 7, 8
CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS, CUBLASLT_EPILOGUE_GELU = 1, 4, 32
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 1, 3
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 5, 6
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 7, 8
CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2
CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_NOT_SUPPORTED = 7, 8, 15

Kernel = Callable[[Sequence[int]], None]  # issues itself on the addresses of its inputs and its results
_REFUSALS = (CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_NOT_SUPPORTED)
_TYPES = {"float32": CUDA_R_32F, "float64": CUDA_R_64F, "float16": CUDA_R_16F, "bfloat16": CUDA_R_16BF}
_ALIGNMENTS = (
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
)
OPERAND_ALIGNMENT = 16  # of every whole buffer, and all that the kernels were compiled to count on


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int * 4),
    )


DECLARATIONS: Declarations = {
    "cublasLtCreate": (POINTER(c_void_p),),
    "cublasLtMatrixLayoutCreate": (POINTER(c_void_p), c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatmulDescCreate": (POINTER(c_void_p), c_int, c_int),
    "cublasLtMatmulPreferenceCreate": (POINTER(c_void_p),),
    **{f"cublasLt{kind}Destroy": (c_void_p,) for kind in ("", "MatrixLayout", "MatmulDesc", "MatmulPreference")},
    **{
        f"cublasLt{kind}SetAttribute": (c_void_p, c_int, c_void_p, c_size_t)
        for kind in ("MatrixLayout", "MatmulDesc", "MatmulPreference")
    },
    "cublasLtMatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, POINTER(HeuristicResult), POINTER(c_int)),
    "cublasLtMatmul": (*[c_void_p] * 14, c_size_t, c_void_p),
}


class Blas(Library):
    """The library on one GPU, whose context must be current."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__("cublasLt", DECLARATIONS)
        self.gpu, self.workspace = gpu, gpu.allocate(GEMM_WORKSPACE).address
        self.handle = self.create("")

    def create(self, kind: str, *arguments: int) -> int:
        return self.gpu.at_close(getattr(self, f"cublasLt{kind}Destroy"), self.new(f"cublasLt{kind}Create", *arguments))

    def set(self, kind: str, handle: int, attribute: int, value: Any) -> None:
        getattr(self, f"cublasLt{kind}SetAttribute")(handle, attribute, ctypes.byref(value), ctypes.sizeof(value))

    def _describe(self, status: int) -> bytes | None:
        return self._function("cublasLtGetStatusString", (c_int,), c_char_p)(status)


class Product:
    """One matmul of a plan, with its descriptors and the algorithm that the library picks for it."""

    def __init__(self, blas: Blas, gemm: Gemm) -> None:
        self._blas, self._gemm = blas, gemm
        is_double = gemm.dtype_name == "float64"
        scalar = ctypes.c_double if is_double else ctypes.c_float
        self._alpha, self._beta = scalar(1), scalar(gemm.addend is not None)
        types = (CUBLAS_COMPUTE_64F, CUDA_R_64F) if is_double else (CUBLAS_COMPUTE_32F, CUDA_R_32F)
        self._operation = blas.create("MatmulDesc", *types)

        result = Matrix(-1, 0, OPERAND_ALIGNMENT, gemm.rows * gemm.columns, gemm.columns, 1)
        self._matrices = gemm.rhs, gemm.lhs, gemm.addend or result, result
        a = self._layout(gemm.rhs, gemm.depth, gemm.columns, gemm.dtype_name)
        b = self._layout(gemm.lhs, gemm.rows, gemm.depth, gemm.dtype_name)
        d = self._layout(result, gemm.rows, gemm.columns, gemm.result_dtype_name)
        self._layouts = a[0], b[0], d[0], d[0]
        self._set(CUBLASLT_MATMUL_DESC_TRANSA, c_int32(a[1]))
        self._set(CUBLASLT_MATMUL_DESC_TRANSB, c_int32(b[1]))
        epilogue = CUBLASLT_EPILOGUE_BIAS * (gemm.bias is not None) | CUBLASLT_EPILOGUE_GELU * gemm.has_gelu
        self._set(CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(epilogue or CUBLASLT_EPILOGUE_DEFAULT))
        if gemm.bias is not None:  # the choice goes by the pointer's alignment, and does not read through it
            self._set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(blas.workspace + gemm.bias.alignment))
        self._choice = self._choose()

    def __call__(self, addresses: Sequence[int]) -> None:
        blas, bias = self._blas, self._gemm.bias
        if bias is not None:
            self._set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(addresses[bias.operand] + bias.offset))
        pairs = zip(self._matrices, self._layouts, strict=True)
        a, b, c, d = ((addresses[matrix.operand] + matrix.offset, layout) for matrix, layout in pairs)
        alpha, beta, algorithm = map(ctypes.byref, (self._alpha, self._beta, self._choice.algo))
        workspace = blas.workspace, GEMM_WORKSPACE
        blas.cublasLtMatmul(
            blas.handle, self._operation, alpha, *a, *b, beta, *c, *d, algorithm, *workspace, blas.gpu.stream
        )

    def _set(self, attribute: int, value: Any) -> None:
        self._blas.set("MatmulDesc", self._operation, attribute, value)

    def _layout(self, matrix: Matrix, rows: int, columns: int, dtype_name: str) -> tuple[int, int]:
        """The matrix as it is stored, and the operation that makes its transpose of that."""
        by_rows = matrix.column_stride == 1 and matrix.row_stride >= columns
        stored = (columns, rows, matrix.row_stride) if by_rows else (rows, columns, matrix.column_stride)
        layout = self._blas.create("MatrixLayout", _TYPES[dtype_name], *stored)
        if self._gemm.batches > 1:
            self._blas.set("MatrixLayout", layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int32(self._gemm.batches))
            self._blas.set(
                "MatrixLayout", layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64(matrix.batch_stride)
            )
        return layout, CUBLAS_OP_N if by_rows else CUBLAS_OP_T

    def _choose(self) -> HeuristicResult:
        blas, choice, found = self._blas, HeuristicResult(), c_int()
        preference = blas.create("MatmulPreference")
        wishes: dict[int, Any] = {
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: c_uint64(GEMM_WORKSPACE),
            # Parts of a sum are never rounded to 16 bits, nor added in an order that varies.
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: c_uint32(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE),
            **{key: c_uint32(matrix.alignment) for key, matrix in zip(_ALIGNMENTS, self._matrices, strict=True)},
        }
        for attribute, value in wishes.items():
            blas.set("MatmulPreference", preference, attribute, value)
        blas.cublasLtMatmulAlgoGetHeuristic(
            blas.handle, self._operation, *self._layouts, preference, 1, ctypes.byref(choice), ctypes.byref(found)
        )
        if not found.value:
            raise CudaError("it has no algorithm", CUBLAS_STATUS_NOT_SUPPORTED)
        return choice


def product_or_fallback(blas: Blas, gemm: Gemm, fallback: Kernel | None) -> Kernel:
    """The library may refuse a product when it is asked for an algorithm, or only when it is to run it."""
    try:
        chosen: Kernel = Product(blas, gemm)
    except CudaError as error:
        if error.status not in _REFUSALS:
            raise
        if fallback is None:
            raise PlanError(f"cuBLASLt refuses {gemm} on GPU {blas.gpu.ordinal}: compile the plan again") from None
        return fallback

    def issue(addresses: Sequence[int]) -> None:
        nonlocal chosen
        try:
            chosen(addresses)
        except CudaError as error:
            if error.status not in _REFUSALS or fallback is None or chosen is fallback:
                raise
            (chosen := fallback)(addresses)

    return issue
