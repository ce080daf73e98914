// Loops, as data flow: an op is in a loop if it depends on one of the loop's `carry` ops, other than through `carried`.
// So the passes on the whole program see one flat block. `outline-loops` then cuts that into functions.
//
// A loop is named by a path, such as "0/2" for one inside loop "0". It runs while its slot 0, a tensor<i1>, is true.

include "placed/Base.td"

class Placed_LoopOp<string mnemonic, dag tensors, list<Trait> traits = []> : Placed_ValueOp<mnemonic, traits> {
  let arguments = !con(tensors, (ins StrAttr:$loop, I64Attr:$slot));
  let assemblyFormat = "$loop `slot` $slot operands attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 0;
}

def Placed_CarryOp : Placed_LoopOp<"carry", (ins Placed_Tensor:$input),
                                   [AllShapesMatch<["input", "result"]>, AllElementTypesMatch<["input", "result"]>]> {
  let summary = "What a slot holds at the start of an iteration: at first, `input`";
}

def Placed_CarryNextOp : Placed_LoopOp<"carry_next", (ins Placed_Tensor:$input, Placed_TensorOf<[I1]>:$after)> {
  let summary = "Gives a slot its value for the next iteration";
  let description = [{
    A slot without one keeps its first value. The result is a true scalar, which chains the slots of a loop together.
  }];
}

def Placed_CarriedOp : Placed_LoopOp<"carried", (ins Placed_Tensor:$input, Placed_TensorOf<[I1]>:$after),
                                     [AllShapesMatch<["input", "result"]>, AllElementTypesMatch<["input", "result"]>]> {
  let summary = "What a slot holds when the loop has ended";
  let description = [{ `input` is the slot's `carry`, and `after` the loop's last `carry_next`. }];
}
