// Ops that make values or compute with them.

include "mlir/IR/BuiltinAttributeInterfaces.td"
include "placed/Attributes.td"

def Placed_ParameterOp : Placed_ValueOp<"parameter"> {
  let summary = "A weight, by name";
  let description = [{
    Weights are never embedded in the IR. `sbp` is what the user asked for. `packing` says that the shard is
    stored in panels: it lists their width, the matrix's columns, how many rows interleave, then the shape and the order of the transpose that
    gives the matrix.
  }];
  let arguments = (ins StrAttr:$key, OptionalAttr<Placed_SbpAttr>:$sbp, OptionalAttr<DenseI64ArrayAttr>:$packing);
  let assemblyFormat = "$key attr-dict `:` type($result)";
  let hasVerifier = 0;
}

def Placed_ConstantOp : Placed_ValueOp<"constant"> {
  let summary = "A scalar";
  let description = [{ Floats are given as `f64` and rounded to the result's type; the rest as `i64`. }];
  let arguments = (ins AnyAttrOf<[F64Attr, I64Attr]>:$value);
  let assemblyFormat = "$value attr-dict `->` type($result)";
}

def Placed_IotaOp : Placed_ValueOp<"iota"> {
  let summary = "The vector 0, 1, 2, ...";
  let results = (outs Placed_Indices:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Placed_SizeOp : Placed_ValueOp<"size"> {
  let summary = "The value that an extent has in this call";
  let arguments = (ins StrAttr:$extent);
  let results = (outs Placed_Integer:$result);
  let assemblyFormat = "$extent attr-dict `:` type($result)";
  let hasVerifier = 0;
}

def Placed_SetSizeOp : Placed_Op<"set_size", [MemoryEffects<[MemWrite]>]> {
  let summary = "Gives a size symbol a value that comes from data";
  let description = [{ The value must lie within the symbol's bounds. Only later ops may name the symbol. }];
  let arguments = (ins Placed_Integer:$value, StrAttr:$symbol);
  let assemblyFormat = "$symbol `=` $value attr-dict `:` type($value)";
}

// Scalar functions by signature. Each list becomes a predicate for the verifier.
class Placed_Functions<string predicate, list<string> names> {
  list<string> words = names;
  string declaration = "bool " # predicate # "() { return ::placed::isKeyword(getFnAttr(), {\""
                       # !interleave(names, "\", \"") # "\"}); }\n";
}
defvar floatUnary = Placed_Functions<"isFloatUnary", [
  "exp", "expm1", "log", "log1p", "sqrt", "erf", "erfc", "tanh", "sin", "cos", "tan", "asin", "acos", "atan",
  "sinh", "cosh", "asinh", "acosh", "atanh", "floor", "ceil", "round", "trunc"]>;
defvar floatBinary = Placed_Functions<"isFloatBinary", ["pow", "atan2"]>;
defvar unary = Placed_Functions<"isUnary", ["neg", "abs"]>;
defvar binary = Placed_Functions<"isBinary", ["add", "sub", "mul", "div", "rem", "max", "min"]>;
defvar integerBinary = Placed_Functions<"isIntegerBinary", ["and", "or", "xor", "shl", "shr", "random"]>;
defvar comparison = Placed_Functions<"isComparison", ["eq", "ne", "lt", "le", "gt", "ge"]>;
defvar conversion = Placed_Functions<"isConversion", ["cast", "bitcast"]>;
defvar functions = [floatUnary, floatBinary, unary, binary, integerBinary, comparison, conversion];

def Placed_ElementwiseOp : Placed_ValueOp<"elementwise"> {
  let summary = "A scalar function, applied to operands of one shape";
  let description = [{
    Integer `div` and `rem` round towards zero and give 0 for a zero divisor. `max` and `min` propagate NaN.
    `round` takes ties to even. A shift by a negative count, or by the width or more, shifts every bit out.
    On `i1`, `add` is or and `mul` is and. `cast` to `i1` tests for non-zero. `select` takes the condition first.
    `random` hashes an `i64` key and an `i64` counter to 64 random bits.
  }];
  let arguments = (ins Placed_Keyword<!foldl(["select"], functions, all, kind, all # kind.words)>:$fn,
                       Variadic<Placed_Tensor>:$inputs);
  let assemblyFormat = "custom<Keyword>($fn) $inputs attr-dict `:` type($inputs) `->` type($result)";
  let extraClassDeclaration = !interleave(!foreach(kind, functions, kind.declaration), "");
}

defvar combiners = ["sum", "prod", "max", "min"];

def Placed_ReduceOp : Placed_ValueOp<"reduce"> {
  let summary = "Combines the elements along some dimensions, which the result drops";
  let description = [{ `dims` ascend. An empty reduction gives the combiner's identity. }];
  let arguments = (ins Placed_Keyword<combiners>:$combiner, Placed_Tensor:$input, DenseI64ArrayAttr:$dims);
  let assemblyFormat = "custom<Keyword>($combiner) $input `over` $dims attr-dict `:` type($input) `->` type($result)";
}

def Placed_ScanOp : Placed_ValueOp<"scan"> {
  let summary = "The inclusive running combination along the last dimension";
  let arguments = (ins Placed_Keyword<combiners>:$combiner, Placed_Tensor:$input);
  let assemblyFormat = "custom<Keyword>($combiner) $input attr-dict `:` type($input) `->` type($result)";
}

def Placed_SortOp : Placed_ValueOp<"sort"> {
  let summary = "The positions that sort the last dimension";
  let description = [{ The sort is stable, and NaN is larger than any number. }];
  let arguments = (ins Placed_Tensor:$input, UnitAttr:$descending);
  let results = (outs Placed_Indices:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}

def Placed_MatmulOp : Placed_ValueOp<"matmul"> {
  let summary = "[batch..., rows..., k] x [batch..., k, n] -> [batch..., rows..., n]";
  let description = [{
    The rank of `rhs` gives the number of batch dimensions. 16-bit floats accumulate in `f32`.
    The result of 16-bit operands may be `f32`, and is then not rounded.

    With `groups`, which is [batch...], `rhs` is [groups, k, n], and each batch takes the matrix that its number picks.
    A number out of range gives zeros. `group_count` is how many there are on all ranks together. `sort-groups` leaves
    one batch dimension, no number out of range, and no `group_count`.
  }];
  let arguments = (ins Placed_Tensor:$lhs, Placed_Tensor:$rhs, Optional<Placed_Indices>:$groups,
                       OptionalAttr<I64Attr>:$group_count);
  let assemblyFormat = [{
    $lhs `,` $rhs (`by` `(` $groups^ `:` type($groups) `)`)? attr-dict `:` type($lhs) `,` type($rhs) `->` type($result)
  }];
}

def Placed_GroupedOuterOp : Placed_ValueOp<"grouped_outer"> {
  let summary = "[rows..., k] and [rows..., n] -> [groups, k, n]: for each group, the sum of its rows' outer products";
  let description = [{
    That is the gradient of the matrices of a `matmul` with `groups`. `like` is those matrices. It is not read, but
    keeps each gradient on the rank that has the matrix. A row whose group is out of range is dropped.
  }];
  let arguments = (ins Placed_Tensor:$lhs, Placed_Tensor:$rhs, Placed_Indices:$groups, Placed_Tensor:$like,
                       I64Attr:$group_count);
  let assemblyFormat = "$lhs `,` $rhs `by` $groups `like` $like attr-dict `:` type(operands) `->` type($result)";
}

def Placed_DequantizeOp : Placed_ValueOp<"dequantize"> {
  let summary = "The weights that blocks of 32-bit words stand for";
  let description = [{
    The blocks lie along `dim`. `format` lists the bits of a code, the weights in a block, how many share a 16-bit scale,
    how many share an integer sub-scale, whether they have minimums, and whether code times sub-scale fits a byte.
    The result is never folded: a matmul reads the words, and any other op works out the elements that it needs.
  }];
  let arguments = (ins Placed_TensorOf<[I32]>:$input, I64Attr:$dim, DenseI64ArrayAttr:$format);
  let results = (outs Placed_TensorOf<[F32]>:$result);
  let assemblyFormat = "$input `dim` $dim `as` $format attr-dict `:` type($input) `->` type($result)";
}

def Placed_MaskedSumOp : Placed_ValueOp<"masked_sum"> {
  let summary = "[batch..., m, k] picks rows of [batch..., k, n] to add up -> [batch..., m, n]";
  let description = [{
    Unlike in a matmul by zeros and ones, a row that is not picked has no effect even if it holds a NaN. That is slow,
    so it is for rare cases: unless the scalar `enabled` is true, the result is zeros and nothing else is read.
  }];
  let arguments = (ins Placed_TensorOf<[I1]>:$mask, Placed_Tensor:$input, Placed_TensorOf<[I1]>:$enabled);
  let assemblyFormat = [{
    $mask `,` $input `if` $enabled attr-dict `:` type($mask) `,` type($input) `,` type($enabled) `->` type($result)
  }];
}

// What attention and its gradient share: the mask.
class Placed_MaskedOp<string mnemonic, dag tensors, string syntax>
    : Placed_ValueOp<mnemonic, [AttrSizedOperandSegments, IsolatedFromAbove]> {
  let arguments = !con(tensors, (ins Variadic<Placed_Tensor>:$terms, Optional<Placed_Indices>:$key_ranges,
                                     F64Attr:$scale));
  let regions = (region MaxSizedRegion<1>:$mask);
  let assemblyFormat = syntax # [{
    (`,` $terms^)? (`within` $key_ranges^)? attr-dict `:` type(operands) `->` type(results) (`mask` $mask^)?
  }];
}

def Placed_AttentionOp : Placed_MaskedOp<"attention",
    (ins Placed_Tensor:$query, Placed_Tensor:$key, Placed_Tensor:$value, OptionalAttr<I64Attr>:$splits),
    "$query `,` $key `,` $value"> {
  let summary = "softmax(scale * query . key + mask) . value";
  let description = [{
    `query` is [b, t, h, d], `key` [b, s, g, d], `value` [b, s, g, e] and the result [b, t, h, e], where g divides h.
    With `splits`, a GPU's kernel cuts the keys into that many runs, and gives [b, t, h, e + 2, splits] in f32 or f64.
    For each run that is the sum of the values by exp(score - greatest), the sum of those weights, and the greatest.

    The mask is never stored. Each of `terms` broadcasts to [b, h, t, s], and the region `mask` computes one element of
    the mask from one element of each. With a single term, the region may be left out. The mask is a float to add, or
    an `i1` that is true where the query may look. A key whose mask is false or minus infinity has no effect on that
    query, even if it holds a NaN. A query that may look nowhere gives zeros.

    `key_ranges` broadcasts to [b, h, ceil(t / 64), 2]. It gives each band of 64 queries a start and a stop, and
    promises that all keys outside them are masked. With 4 in the place of 2, a second start and stop follow, between
    which the mask is true, or zero, for the whole band.
  }];
}

def Placed_AttentionStatisticsOp : Placed_MaskedOp<"attention_statistics",
    (ins Placed_Tensor:$query, Placed_Tensor:$key, Placed_Tensor:$value), "$query `,` $key `,` $value"> {
  let summary = "What an attention's softmax finds for each query, from which any weight can be computed again";
  let description = [{
    The operands are as for `attention`, and the two ops run as one kernel. The result is [b, t, h, 2], in f32 or f64:
    the greatest score, and the logarithm of the sum of exp(score - greatest). They are kept apart because a mask may
    add a number so large that their sum would lose the second. A query that may look nowhere gives zeros.
  }];
}

def Placed_AttentionGradientOp : Placed_MaskedOp<"attention_gradient",
    (ins Placed_Keyword<["query", "key", "value"]>:$of, Placed_Tensor:$gradient, Placed_Tensor:$query,
         Placed_Tensor:$key, Placed_Tensor:$value, Variadic<Placed_Tensor>:$saved),
    "custom<Keyword>($of) $gradient `,` $query `,` $key `,` $value (`saved` `(` $saved^ `)`)?"> {
  let summary = "The gradient of an attention's query, key or value, from that of its result";
  let description = [{
    The operands are as for `attention`, with as many key heads as query heads, and `gradient` is [b, t, h, e]. The
    result has the shape of the operand that `of` names. The gradients of one attention run as one kernel.

    `saved` spares the kernel a pass over the keys. It is empty, or holds the `attention_statistics` and then the
    product of `gradient` with the attention's result for each query, as [b, t, h, 1].
  }];
}

def Placed_GatherOp : Placed_ValueOp<"gather"> {
  let summary = "Looks elements up by index";
  let description = [{
    With n indices, each [batch..., picks...], `input` is [batch..., n looked-up dimensions, rest...] and the
    result [batch..., picks..., rest...]. An index out of range gives zeros; reporting it is a `check`'s job.
  }];
  let arguments = (ins Placed_Tensor:$input, Variadic<Placed_Indices>:$indices, ConfinedAttr<I64Attr, [IntNonNegative]>:$batch);
  let assemblyFormat = [{
    $input `[` $indices `]` `batch` $batch attr-dict `:` type($input) `,` type($indices) `->` type($result)
  }];
}

def Placed_ScatterOp : Placed_ValueOp<"scatter"> {
  let summary = "A copy of `input` with `updates` written or combined at indices";
  let description = [{
    `updates` has the shape that `gather` would give. Updates apply in order, so with `set` the last one wins.
    One whose index is out of range is dropped.
  }];
  let arguments = (ins Placed_Keyword<combiners # ["set"]>:$combiner, Placed_Tensor:$input, Placed_Tensor:$updates,
                       Variadic<Placed_Indices>:$indices, ConfinedAttr<I64Attr, [IntNonNegative]>:$batch);
  let assemblyFormat = [{
    custom<Keyword>($combiner) $input `[` $indices `]` `,` $updates `batch` $batch attr-dict
    `:` type($input) `,` type($updates) `,` type($indices) `->` type($result)
  }];
}

def Placed_CheckOp : Placed_Op<"check", [MemoryEffects<[MemWrite]>]> {
  let summary = "Fails the call with `message` unless every element is true";
  let description = [{ The step still runs to its end, so no other op may rely on a check for safety. }];
  let arguments = (ins Placed_TensorOf<[I1]>:$condition, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict `:` type($condition)";
}
