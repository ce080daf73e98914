#ifndef PLACED_ATTRIBUTES_TD
#define PLACED_ATTRIBUTES_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/TensorEncoding.td"
include "placed/Base.td"

class Placed_Attr<string name, string word, list<Trait> traits = []> : AttrDef<Placed_Dialect, name, traits> {
  let mnemonic = word;
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

def Placed_PlacementAttr : Placed_Attr<"Placement", "placement"> {
  let summary = "A device type and a mesh of ranks";
  let description = [{
    `#placed.placement<cpu, [0, 1]>` is a line of two ranks, and `#placed.placement<cuda, [[0, 1], [2, 3]]>`
    a 2x2 mesh. As a tensor's encoding, it says that the SBP is still to be inferred.
  }];
  let parameters = (ins StringRefParameter<>:$device, ArrayRefParameter<"int64_t">:$mesh,
                        ArrayRefParameter<"int64_t">:$ranks);
}

def Placed_SbpAttr : Placed_Attr<"Sbp", "sbp"> {
  let summary = "Split, broadcast or partial, for each mesh axis";
  let description = [{
    `#placed.sbp<[S(1, outer=3, unit=64), B, P(sum)]>`. A split sees its dimension as outer x n x unit and
    shares out n; both default to 1, and one that varies is quoted. A partial is `sum`, `max` or `min`, and one list has one kind.
  }];
  let parameters = (ins ArrayRefParameter<"::placed::AxisSbp">:$axes);
}

def Placed_LayoutAttr : Placed_Attr<"Layout", "layout", [DeclareAttrInterfaceMethods<VerifiableTensorEncoding>]> {
  let summary = "Where a tensor lives, and how its ranks share it";
  let description = [{
    The encoding of a placed tensor: `tensor<128x768xf32, #placed.layout<#p, [S(0)]>>`.
  }];
  let parameters = (ins "PlacementAttr":$placement, "SbpAttr":$sbp);
}

def Placed_ExtentsAttr : Placed_Attr<"Extents", "extents", [DeclareAttrInterfaceMethods<VerifiableTensorEncoding>]> {
  let summary = "What each `?` of a tensor's shape stands for";
  let description = [{
    The encoding of a tensor whose shape varies: `tensor<?x768xf32, #placed.extents<["2*n[1:64] + 1"]>>`. Each
    symbol is given with its least and greatest value. The tensor's placement or layout may follow the list.
    Tensors are dense at the sizes of each call.
  }];
  let parameters = (ins "::mlir::ArrayAttr":$sizes, OptionalParameter<"::mlir::Attribute">:$where);
  let hasCustomAssemblyFormat = 0;
  let assemblyFormat = "`<` $sizes (`,` $where^)? `>`";
  let genVerifyDecl = 0;
}

#endif
