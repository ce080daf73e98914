// Ops of partitioned programs. One function serves a class of workers (a worker is one rank's cpu or GPU), listed in
// its `placed.workers`. Whatever differs within the class is an array with an entry for each, in that order.

include "mlir/Interfaces/ControlFlowInterfaces.td"
include "placed/Base.td"

def Placed_PerWorkerOp : Placed_ValueOp<"per_worker"> {
  let summary = "An integer that depends on who runs the function";
  let arguments = (ins DenseI64ArrayAttr:$values);
  let results = (outs Placed_Integer:$result);
  let assemblyFormat = "$values attr-dict `:` type($result)";
  let hasVerifier = 0;
}

def Placed_DynamicSliceOp : Placed_ValueOp<"dynamic_slice"> {
  let summary = "A slice whose start is a value, and is known to be in range";
  let arguments = (ins Placed_Tensor:$input, Placed_Integer:$start, I64Attr:$dim);
  let assemblyFormat = [{
    $input `dim` $dim `start` $start attr-dict `:` type($input) `,` type($start) `->` type($result)
  }];
}

def Placed_ExchangeOp : Placed_Op<"exchange", [MemoryEffects<[MemWrite]>]> {
  let summary = "Sends pieces to peers and receives theirs";
  let description = [{
    Piece i goes to worker `targets[i][w]`, and result j comes from `sources[j][w]`, where w is the worker's
    position in the class. Exchanges with one `id` meet, and between two workers the pieces arrive in order.
    Every function holds its exchanges in ascending order of `id`, so they cannot deadlock. An exchange only
    moves bytes: ordinary ops cut the pieces and combine them, and fuse like any others.
  }];
  let arguments = (ins Variadic<Placed_Tensor>:$pieces, I64Attr:$id,
                       TypedArrayAttrBase<DenseI64ArrayAttr, "peers">:$targets,
                       TypedArrayAttrBase<DenseI64ArrayAttr, "peers">:$sources);
  let results = (outs Variadic<Placed_Tensor>:$received);
  let assemblyFormat = [{
    $id `(` $pieces `)` `to` $targets `from` $sources attr-dict `:` functional-type($pieces, $received)
  }];
  let hasVerifier = 1;
}

// `lower-exchanges` turns each exchange into these four commands, which are what a transport carries out.

def Placed_SendOp : Placed_Op<"send", [MemoryEffects<[MemWrite]>,
    PredOpTrait<"each piece has its targets", CPred<"getTargets().size() == getPieces().size()">>]> {
  let summary = "Starts to send the pieces of exchange `id`";
  let description = [{
    It never waits. The pieces' memory must stay as it is until `await send`, or else to the end of the call.
  }];
  let arguments = (ins Variadic<Placed_Tensor>:$pieces, I64Attr:$id,
                       TypedArrayAttrBase<DenseI64ArrayAttr, "peers">:$targets);
  let assemblyFormat = "$id `(` $pieces `)` `to` $targets attr-dict `:` type($pieces)";
}

def Placed_ReceiveOp : Placed_Op<"receive", [MemoryEffects<[MemWrite]>,
    PredOpTrait<"each piece has its sources and its offset",
                CPred<"getSources().size() == getNumResults() && getOffsets().size() == getNumResults()">>]> {
  let summary = "Starts to receive the pieces of exchange `id`";
  let description = [{
    It never waits. The pieces may be read between `await receive` and `release`. They arrive at `offsets` in the
    worker's inbox, or with `in_arena` in its arena. Threads need no inbox: they read a piece where its sender has it.
  }];
  let arguments = (ins I64Attr:$id, TypedArrayAttrBase<DenseI64ArrayAttr, "peers">:$sources,
                       DenseI64ArrayAttr:$offsets, UnitAttr:$in_arena);
  let results = (outs Variadic<Placed_Tensor>:$received);
  let assemblyFormat = "$id `from` $sources `at` $offsets (`in_arena` $in_arena^)? attr-dict `:` type($received)";
}

def Placed_AwaitOp : Placed_Op<"await", [MemoryEffects<[MemWrite]>]> {
  let summary = "Waits until the pieces of a `receive` have arrived, or the memory of a `send` is free";
  let arguments = (ins Placed_Keyword<["send", "receive"]>:$side, I64Attr:$id);
  let assemblyFormat = "custom<Keyword>($side) $id attr-dict";
}

def Placed_ReleaseOp : Placed_Op<"release", [MemoryEffects<[MemWrite]>]> {
  let summary = "Says that the received pieces of exchange `id` will not be read again";
  let arguments = (ins I64Attr:$id);
  let assemblyFormat = "$id attr-dict";
}

def Placed_FoldedOp : Placed_ValueOp<"folded"> {
  let summary = "Result `number` of the worker's init function";
  let arguments = (ins I64Attr:$number);
  let assemblyFormat = "$number attr-dict `:` type($result)";
  let hasVerifier = 0;
}

def Placed_QuantizeOp : Placed_ValueOp<"quantize"> {
  let summary = "Activations rounded to int8, in groups along the last dimension";
  let description = [{
    Each `group` of elements becomes 32-bit words: its codes, four to a word; its scale, as the bits of an `f32`; and
    for each `span` of the codes, the negative of their sum. Words of zero stand for zeros.
  }];
  let arguments = (ins Placed_TensorOf<[F32]>:$input, I64Attr:$group, I64Attr:$span);
  let results = (outs Placed_TensorOf<[I32]>:$result);
  let assemblyFormat = "$input `group` $group `span` $span attr-dict `:` type($input) `->` type($result)";
}

def Placed_PackedMatmulOp : Placed_ValueOp<"packed_matmul"> {
  let summary = "A matmul whose right operand is in panels: [batch..., panel, k, width]";
  let description = [{ 
    The last panel is padded. The operands may have other types than the result. If `lhs` is `bf16`, two rows of a
    panel are multiplied at a time, and their elements alternate unless `rows_apart` is set. With a `format`, as
    `dequantize` has, the panels hold blocks of words and `lhs` is what `quantize` gives.
  }];
  let arguments = (ins Placed_Tensor:$lhs, Placed_Tensor:$rhs, Optional<Placed_Indices>:$groups, UnitAttr:$rows_apart,
                       OptionalAttr<DenseI64ArrayAttr>:$format);
  let assemblyFormat = [{
    $lhs `,` $rhs (`by` `(` $groups^ `:` type($groups) `)`)? attr-dict `:` type($lhs) `,` type($rhs) `->` type($result)
  }];
}

def Placed_RepairProductOp : Placed_ValueOp<"repair_product", [AllTypesMatch<["estimate", "result"]>,
                                                               AllShapesMatch<["lhs", "padding"]>]> {
  let summary = "`estimate` where that is finite, and elsewhere the element of [rows..., k] x [k, n]";
  let description = [{
    A fast algorithm for a product may overflow, or subtract infinities, where the plain sum does not. Only the
    elements that need the plain sum pay for it. That sum leaves out the elements of `lhs` at which `padding` is true.
  }];
  let arguments = (ins Placed_Tensor:$estimate, Placed_Tensor:$lhs, Placed_Tensor:$rhs, Placed_TensorOf<[I1]>:$padding);
  let assemblyFormat = [{
    $estimate `from` $lhs `,` $rhs `without` $padding attr-dict
    `:` type($lhs) `,` type($rhs) `,` type($padding) `->` type($result)
  }];
  let hasVerifier = 0;
}

def Placed_KernelOp : Placed_Op<"kernel", [Pure, IsolatedFromAbove, SingleBlock]> {
  let summary = "Ops that run as one piece of code";
  let description = [{
    The operands and the results are dense arrays in memory; nothing inside is. `kind` names the generator:
    `rows`, or the one op in the body that needs a loop nest of its own. A `gemm` is a matmul that a GPU's library
    runs. A `scatter` kernel works in the memory of its first operand. A `rows` kernel may have several results of one
    size; on a GPU, others may have the size of its reductions. An attention's kernels have one for each of its own. The
    body of a `combo` is `rows` kernels that do not depend on each other, which a GPU runs in one launch.
  }];
  let arguments = (ins Placed_Keyword<["rows", "matmul", "gemm", "attention", "attention_gradient", "scan", "sort",
                                       "scatter", "quantize", "combo"]>:$kind,
                       Variadic<Placed_Tensor>:$inputs);
  let results = (outs Variadic<Placed_Tensor>:$outputs);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    custom<Keyword>($kind) `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs) $body
  }];
  let hasRegionVerifier = 1;
}

def Placed_YieldOp
    : Placed_Op<"yield", [Pure, Terminator,
                          ParentOneOf<["KernelOp", "AttentionOp", "AttentionStatisticsOp", "AttentionGradientOp"]>]> {
  let summary = "The values that a kernel stores, or the element of a mask";
  let arguments = (ins Variadic<Placed_Tensor>:$values);
  let assemblyFormat = "$values attr-dict `:` type($values)";
}

def Placed_AliasOp : Placed_ValueOp<"alias"> {
  let summary = "A dense part of the input's memory, from element `start` on";
  let arguments = (ins Placed_Tensor:$input, I64Attr:$start);
  let assemblyFormat = "$input `start` $start attr-dict `:` type($input) `->` type($result)";
}
