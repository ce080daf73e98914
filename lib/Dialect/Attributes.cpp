// Syntax and verifiers of placements, SBPs, layouts and extents.
#include "Placed.h"

#include "llvm/ADT/SmallSet.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace placed;

#define GET_ATTRDEF_CLASSES
#include "Attrs.cpp.inc"

void PlacedDialect::registerAttributes() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "Attrs.cpp.inc"
      >();
}

using EmitError = function_ref<InFlightDiagnostic()>;
constexpr size_t maxMeshAxes = 8;
constexpr int64_t maxRanks = 4096;

// ---- #placed.placement<cpu, [[0, 1], [2, 3]]>

/// Parses a rank or a list of equal meshes, and gives its shape.
static ParseResult parseMesh(AsmParser &parser, SmallVector<int64_t> &mesh, SmallVector<int64_t> &ranks,
                             size_t depth = 0) {
  if (failed(parser.parseOptionalLSquare()))
    return parser.parseInteger(ranks.emplace_back());
  if (depth == maxMeshAxes)
    return parser.emitError(parser.getCurrentLocation()) << "a mesh has at most " << maxMeshAxes << " axes";
  int64_t count = 0;
  auto parseRow = [&]() -> ParseResult {
    SmallVector<int64_t> row;
    if (parseMesh(parser, row, ranks, depth + 1))
      return failure();
    if (count++ && row != mesh)
      return parser.emitError(parser.getCurrentLocation(), "the rows of a mesh must have one shape");
    mesh = row;
    return success();
  };
  if (parser.parseCommaSeparatedList(parseRow) || parser.parseRSquare())
    return failure();
  mesh.insert(mesh.begin(), count);
  return success();
}

static void printMesh(AsmPrinter &printer, ArrayRef<int64_t> mesh, ArrayRef<int64_t> ranks) {
  if (mesh.empty()) {
    printer << ranks.front();
    return;
  }
  size_t row = ranks.size() / mesh.front();
  printer << "[";
  llvm::interleaveComma(llvm::seq(mesh.front()), printer,
                        [&](int64_t i) { printMesh(printer, mesh.drop_front(), ranks.slice(i * row, row)); });
  printer << "]";
}

Attribute PlacementAttr::parse(AsmParser &parser, Type) {
  StringRef device;
  SmallVector<int64_t> mesh, ranks;
  if (parser.parseLess() || parser.parseKeyword(&device) || parser.parseComma() || parseMesh(parser, mesh, ranks) ||
      parser.parseGreater())
    return {};
  return parser.getChecked<PlacementAttr>(parser.getContext(), device, mesh, ranks);
}

void PlacementAttr::print(AsmPrinter &printer) const {
  printer << "<" << getDevice() << ", ";
  printMesh(printer, getMesh(), getRanks());
  printer << ">";
}

LogicalResult PlacementAttr::verify(EmitError error, StringRef device, ArrayRef<int64_t> mesh,
                                    ArrayRef<int64_t> ranks) {
  if (device != "cpu" && device != "cuda")
    return error() << "the device must be cpu or cuda, not " << device;
  if (mesh.empty())
    return error() << "the ranks must be a list";
  llvm::SmallSet<int64_t, 16> seen;
  for (int64_t rank : ranks) {
    if (rank < 0 || !seen.insert(rank).second)
      return error() << "rank " << rank << " is negative or given twice";
    if (rank >= maxRanks)
      return error() << "rank " << rank << " is not below the limit of " << maxRanks;
  }
  return success();
}

// ---- [S(1, outer=3, unit=64), B, P(sum)]

static ParseResult parseFactor(AsmParser &parser, SplitFactor &factor) {
  std::string extent;
  if (failed(parser.parseOptionalString(&extent)))
    return parser.parseInteger(factor.number);
  factor.extent = parser.getBuilder().getStringAttr(extent);
  return success();
}

static void printFactor(AsmPrinter &printer, StringRef name, const SplitFactor &factor) {
  if (factor.extent)
    printer << ", " << name << "=" << factor.extent;
  else if (factor.number != 1)
    printer << ", " << name << "=" << factor.number;
}

static ParseResult parseSplit(AsmParser &parser, AxisSbp &sbp) {
  sbp.kind = AxisSbp::Split;
  if (parser.parseInteger(sbp.dim))
    return failure();
  while (succeeded(parser.parseOptionalComma())) {
    bool isOuter = succeeded(parser.parseOptionalKeyword("outer"));
    if ((!isOuter && parser.parseKeyword("unit", " or 'outer'")) || parser.parseEqual() ||
        parseFactor(parser, isOuter ? sbp.outer : sbp.unit))
      return failure();
  }
  return success();
}

static constexpr std::pair<AxisSbp::Kind, StringLiteral> partialNames[] = {
    {AxisSbp::Sum, "sum"}, {AxisSbp::Max, "max"}, {AxisSbp::Min, "min"}};

static ParseResult parsePartial(AsmParser &parser, AxisSbp &sbp) {
  for (auto [kind, name] : partialNames)
    if (succeeded(parser.parseOptionalKeyword(name))) {
      sbp.kind = kind;
      return success();
    }
  return parser.emitError(parser.getCurrentLocation(), "a partial is sum, max or min");
}

static SbpAttr parseAxes(AsmParser &parser) {
  SmallVector<AxisSbp> axes;
  auto parseAxis = [&]() -> ParseResult {
    AxisSbp &sbp = axes.emplace_back();
    if (succeeded(parser.parseOptionalKeyword("B")))
      return success();
    bool isSplit = succeeded(parser.parseOptionalKeyword("S"));
    if (!isSplit && parser.parseKeyword("P", ", 'S' or 'B'"))
      return failure();
    return failure(parser.parseLParen() || (isSplit ? parseSplit : parsePartial)(parser, sbp) || parser.parseRParen());
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseAxis))
    return {};
  return parser.getChecked<SbpAttr>(parser.getContext(), axes);
}

static void printAxes(AsmPrinter &printer, ArrayRef<AxisSbp> axes) {
  printer << "[";
  llvm::interleaveComma(axes, printer, [&](const AxisSbp &sbp) {
    if (sbp.kind == AxisSbp::Broadcast)
      printer << "B";
    for (auto [kind, name] : partialNames)
      if (sbp.kind == kind)
        printer << "P(" << name << ")";
    if (sbp.kind != AxisSbp::Split)
      return;
    printer << "S(" << sbp.dim;
    printFactor(printer, "outer", sbp.outer);
    printFactor(printer, "unit", sbp.unit);
    printer << ")";
  });
  printer << "]";
}

Attribute SbpAttr::parse(AsmParser &parser, Type) {
  SbpAttr sbp;
  return parser.parseLess() || !(sbp = parseAxes(parser)) || parser.parseGreater() ? SbpAttr() : sbp;
}

void SbpAttr::print(AsmPrinter &printer) const {
  printer << "<";
  printAxes(printer, getAxes());
  printer << ">";
}

LogicalResult SbpAttr::verify(EmitError error, ArrayRef<AxisSbp> axes) {
  llvm::SmallSet<AxisSbp::Kind, 3> partials;
  for (const AxisSbp &sbp : axes) {
    if (sbp.dim < 0 || sbp.outer.number < 1 || sbp.unit.number < 1)
      return error() << "a split needs a dimension of 0 or more, and an outer and a unit of 1 or more";
    if (sbp.kind != AxisSbp::Broadcast && sbp.kind != AxisSbp::Split)
      partials.insert(sbp.kind);
  }
  if (partials.size() > 1)
    return error() << "the partials of one layout must be of one kind";
  return success();
}

// ---- #placed.layout<#p, [S(0)]>

Attribute LayoutAttr::parse(AsmParser &parser, Type) {
  PlacementAttr placement;
  SbpAttr sbp;
  if (parser.parseLess() || parser.parseAttribute(placement) || parser.parseComma() || !(sbp = parseAxes(parser)) ||
      parser.parseGreater())
    return {};
  return parser.getChecked<LayoutAttr>(parser.getContext(), placement, sbp);
}

void LayoutAttr::print(AsmPrinter &printer) const {
  printer << "<" << getPlacement() << ", ";
  printAxes(printer, getSbp().getAxes());
  printer << ">";
}

LogicalResult LayoutAttr::verify(EmitError error, PlacementAttr placement, SbpAttr sbp) {
  if (sbp.getAxes().size() != placement.getMesh().size())
    return error() << "a mesh of " << placement.getMesh().size() << " axes needs as many SBPs, not "
                   << sbp.getAxes().size();
  return success();
}

LogicalResult LayoutAttr::verifyEncoding(ArrayRef<int64_t> shape, Type, EmitError error) const {
  for (const AxisSbp &sbp : getSbp().getAxes()) {
    if (sbp.kind != AxisSbp::Split)
      continue;
    if (sbp.dim >= static_cast<int64_t>(shape.size()))
      return error() << "cannot split dimension " << sbp.dim << " of a tensor of rank " << shape.size();
    int64_t size = shape[sbp.dim];
    if (ShapedType::isStatic(size) && (size % sbp.outer.number || size / sbp.outer.number % sbp.unit.number))
      return error() << "outer x unit must divide the split dimension, which is " << size;
  }
  return success();
}

// ---- #placed.extents<["n[1:64]"], #placed.layout<...>>

LogicalResult ExtentsAttr::verifyEncoding(ArrayRef<int64_t> shape, Type element, EmitError error) const {
  if (static_cast<size_t>(llvm::count(shape, ShapedType::kDynamic)) != getSizes().size() ||
      !llvm::all_of(getSizes(), llvm::IsaPred<StringAttr>))
    return error() << "needs the text of an extent for each `?`";
  auto layout = llvm::dyn_cast_if_present<LayoutAttr>(getWhere());
  return layout ? layout.verifyEncoding(shape, element, error) : success();
}

bool placed::isBounded(Type type) {
  auto tensor = cast<RankedTensorType>(type);
  return tensor.hasStaticShape() || isa_and_present<ExtentsAttr>(tensor.getEncoding());
}
