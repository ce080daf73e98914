// Ops that only rearrange elements. They fold into their consumers' indexing.

include "placed/Base.td"

def Placed_ReshapeOp : Placed_ValueOp<"reshape"> {
  let summary = "The same elements, in row-major order, in another shape";
  let arguments = (ins Placed_Tensor:$input);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}

def Placed_TransposeOp : Placed_ValueOp<"transpose"> {
  let summary = "Dimension i of the result is dimension `order[i]` of the input";
  let arguments = (ins Placed_Tensor:$input, DenseI64ArrayAttr:$order);
  let assemblyFormat = "$input $order attr-dict `:` type($input) `->` type($result)";
}

def Placed_BroadcastOp : Placed_ValueOp<"broadcast"> {
  let summary = "Repeats the input along new dimensions";
  let description = [{ Dimension i of the input is dimension `dims[i]` of the result, with the same size. `dims` ascend. }];
  let arguments = (ins Placed_Tensor:$input, DenseI64ArrayAttr:$dims);
  let assemblyFormat = "$input $dims attr-dict `:` type($input) `->` type($result)";
}

def Placed_SliceOp : Placed_ValueOp<"slice"> {
  let summary = "The elements at start, start + step, ... along one dimension";
  let description = [{ The result's type gives their number. `step` may be negative. }];
  let arguments = (ins Placed_Tensor:$input, I64Attr:$dim, I64Attr:$start, I64Attr:$step);
  let assemblyFormat = "$input `dim` $dim `start` $start `step` $step attr-dict `:` type($input) `->` type($result)";
}

def Placed_WindowsOp : Placed_ValueOp<"windows"> {
  let summary = "Sliding windows along one dimension";
  let description = [{
    Dimension `dim` becomes two, [window, tap], which read the input at window * stride + tap * dilation.
    Pooling is a `reduce` of this view, and convolution a `matmul`.
  }];
  let arguments = (ins Placed_Tensor:$input, I64Attr:$dim, I64Attr:$stride, I64Attr:$dilation);
  let assemblyFormat = [{
    $input `dim` $dim `stride` $stride `dilation` $dilation attr-dict `:` type($input) `->` type($result)
  }];
}

def Placed_ConcatOp : Placed_ValueOp<"concat"> {
  let summary = "Joins tensors along one dimension";
  let description = [{ Padding and slice assignment are written with it. }];
  let arguments = (ins Variadic<Placed_Tensor>:$inputs, I64Attr:$dim);
  let assemblyFormat = "$inputs `dim` $dim attr-dict `:` type($inputs) `->` type($result)";
}
