#ifndef PLACED_BASE_TD
#define PLACED_BASE_TD

include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Placed_Dialect : Dialect {
  let name = "placed";
  let cppNamespace = "::placed";
  let summary = "Tensor programs whose values know where they live";
  let description = [{
    A small, closed set of ops on tensors of bounded shape. Before `partition`, shapes are global and a
    tensor's encoding says where it lives. After it, shapes are those of one rank's shards.
  }];
  let useDefaultAttributePrinterParser = 1;
  let extraClassDeclaration = "void registerAttributes();";
}

class Placed_TensorOf<list<Type> elements>
    : RankedTensorOf<elements, [CPred<"::placed::isBounded($_self)">, CPred<"::placed::isAddressable($_self)">],
                     "statically shaped or bounded tensor, of at most 64 dimensions and 2^56 elements,">;
def Placed_Tensor : Placed_TensorOf<[F64, F32, BF16, F16, I64, I32, I16, I8, UI8, I1]>;
def Placed_Indices : Placed_TensorOf<[I64]>;
def Placed_Integer : Type<And<[Placed_Indices.predicate, HasAnyRankOfPred<[0]>]>, "tensor<i64>",
                          "::mlir::RankedTensorType">;

// A string that is one of a few words, and is printed bare by `custom<Keyword>`.
class Placed_Keyword<list<string> words> : StringBasedAttr<
  CPred<"::placed::isKeyword($_self, {\"" # !interleave(words, "\", \"") # "\"})">,
  "one of " # !interleave(words, ", ")>;

// A number, or the text of an extent. `custom<Size>` prints it without a type.
def Placed_Size : AnyAttrOf<[I64Attr, StrAttr]>;

class Placed_Op<string mnemonic, list<Trait> traits = []> : Op<Placed_Dialect, mnemonic, traits>;

// An op with one result and no effect.
class Placed_ValueOp<string mnemonic, list<Trait> traits = []> : Placed_Op<mnemonic, traits # [Pure]> {
  let results = (outs Placed_Tensor:$result);
  let hasVerifier = 1;
}

#endif
