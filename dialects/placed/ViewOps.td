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
  let arguments = (ins Placed_Tensor:$input, I64Attr:$dim, Placed_Size:$start, I64Attr:$step);
  let assemblyFormat = [{
    $input `dim` $dim `start` custom<Size>($start) `step` $step attr-dict `:` type($input) `->` type($result)
  }];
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

// These two are views of all of their input. They are there to tell the passes something.

def Placed_BarrierOp : Placed_ValueOp<"barrier"> {
  let summary = "Its input, as a new value, so that what is computed from it is computed again";
  let description = [{ Equal ops merge unless barriers with different `id`s keep them apart. It costs nothing to run. }];
  let arguments = (ins Placed_Tensor:$input, I64Attr:$id);
  let assemblyFormat = "$input `id` $id attr-dict `:` type($input) `->` type($result)";
}

def Placed_PinOp : Placed_ValueOp<"pin"> {
  let summary = "Its input, stored in memory";
  let description = [{ The op that gives the input runs where it stands, and not in the kernel of a later user. }];
  let arguments = (ins Placed_Tensor:$input);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}
