// Ops that ask for a layout or change one. None outlives `partition`.

include "placed/Attributes.td"

def Placed_ToGlobalOp : Placed_ValueOp<"to_global"> {
  let summary = "The user's request for a layout";
  let description = [{ What is left out is inferred. `device` changes the device type and keeps the mesh. }];
  let arguments = (ins Placed_Tensor:$input, OptionalAttr<Placed_PlacementAttr>:$placement,
                       OptionalAttr<Placed_SbpAttr>:$sbp, OptionalAttr<Placed_Keyword<["cpu", "cuda"]>>:$device);
  let assemblyFormat = "$input attr-dict `:` type($input) `to` type($result)";
}

def Placed_BoxingOp : Placed_ValueOp<"boxing"> {
  let summary = "The same value in another layout";
  let arguments = (ins Placed_Tensor:$input);
  let assemblyFormat = "$input attr-dict `:` type($input) `to` type($result)";
}

def Placed_RelabelOp : Placed_ValueOp<"relabel"> {
  let summary = "The same shards under another layout, with nothing sent";
  let description = [{
    It makes each rank's term of a partial sum seem broadcast, and back. In between, the replicas differ.
  }];
  let arguments = (ins Placed_Tensor:$input);
  let assemblyFormat = "$input attr-dict `:` type($input) `to` type($result)";
}

def Placed_ToLocalOp : Placed_ValueOp<"to_local"> {
  let summary = "The shard that `rank` holds when the input has `layout`";
  let description = [{ The result lives on that rank alone. `local_map` is this op, then `from_local`. }];
  let arguments = (ins Placed_Tensor:$input, Placed_LayoutAttr:$layout, I64Attr:$rank);
  let assemblyFormat = "$input `of` $layout `on` $rank attr-dict `:` type($input) `->` type($result)";
}

def Placed_FromLocalOp : Placed_ValueOp<"from_local"> {
  let summary = "The tensor that has these shards under `layout`";
  let description = [{ There is one shard for each rank, in the order of the mesh. }];
  let arguments = (ins Variadic<Placed_Tensor>:$shards, Placed_LayoutAttr:$layout);
  let assemblyFormat = "$shards `as` $layout attr-dict `:` type($shards) `->` type($result)";
}
