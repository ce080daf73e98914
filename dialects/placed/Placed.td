// The whole dialect: the one file that mlir-tblgen is given.

include "placed/Attributes.td"
include "placed/ComputeOps.td"
include "placed/ViewOps.td"
include "placed/LoopOps.td"
include "placed/LayoutOps.td"
include "placed/LocalOps.td"
