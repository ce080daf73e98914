// Verifiers of shapes and element types. Whether layouts fit an op is for its SBP rule to say.
// Here any `?` equals any other: passes/verification.py compares the extents that they stand for.
#include "Placed.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace placed;

static ParseResult parseKeyword(OpAsmParser &parser, StringAttr &word) {
  StringRef text;
  if (parser.parseKeyword(&text))
    return failure();
  word = parser.getBuilder().getStringAttr(text);
  return success();
}

static void printKeyword(OpAsmPrinter &printer, Operation *, StringAttr word) { printer << word.getValue(); }

static ParseResult parseSize(OpAsmParser &parser, Attribute &size) {
  std::string extent;
  if (failed(parser.parseOptionalString(&extent)))
    return parser.parseAttribute(size, parser.getBuilder().getI64Type());
  size = parser.getBuilder().getStringAttr(extent);
  return success();
}

static void printSize(OpAsmPrinter &printer, Operation *, Attribute size) { printer.printAttributeWithoutType(size); }

#define GET_OP_CLASSES
#include "Ops.cpp.inc"

using Shape = SmallVector<int64_t>;

static RankedTensorType typeOf(Value value) { return cast<RankedTensorType>(value.getType()); }
static ArrayRef<int64_t> shapeOf(Value value) { return typeOf(value).getShape(); }
static int64_t rankOf(Value value) { return typeOf(value).getRank(); }
static Type elementOf(Value value) { return typeOf(value).getElementType(); }
static bool varies(ArrayRef<int64_t> sizes) { return ShapedType::isDynamicShape(sizes); }
static bool varies(Operation *op) {
  auto isDynamic = [](Value value) { return varies(shapeOf(value)); };
  return llvm::any_of(op->getOperands(), isDynamic) || llvm::any_of(op->getResults(), isDynamic);
}
static bool hasLayout(Value value) {
  Attribute encoding = typeOf(value).getEncoding();
  auto extents = dyn_cast_if_present<ExtentsAttr>(encoding);
  return isa_and_present<LayoutAttr>(extents ? extents.getWhere() : encoding);
}
static bool startsWith(ArrayRef<int64_t> sizes, ArrayRef<int64_t> first) {
  return sizes.take_front(first.size()) == first;
}
static Shape join(ArrayRef<int64_t> a, ArrayRef<int64_t> b) {
  return llvm::to_vector_of<int64_t>(llvm::concat<const int64_t>(a, b));
}

static LogicalResult require(Operation *op, bool holds, const Twine &message) {
  return holds ? success() : LogicalResult(op->emitOpError(message));
}

static LogicalResult expect(Operation *op, StringRef role, Value value, ArrayRef<int64_t> shape, Type element) {
  if (shapeOf(value) == shape && elementOf(value) == element)
    return success();
  return op->emitOpError() << "needs " << role << " of shape [" << shape << "] and type " << element;
}

/// The result has this shape, and the first operand's element type.
static LogicalResult expectResult(Operation *op, ArrayRef<int64_t> shape) {
  return expect(op, "a result", op->getResult(0), shape, elementOf(op->getOperand(0)));
}

static LogicalResult expectDims(Operation *op, ArrayRef<int64_t> dims, int64_t rank) {
  bool ascend = std::adjacent_find(dims.begin(), dims.end(), std::greater_equal<>()) == dims.end();
  return require(op, ascend && (dims.empty() || (dims.front() >= 0 && dims.back() < rank)),
                 "needs distinct, ascending dimensions below " + Twine(rank));
}

/// The result is the input but for the size of `dim`.
static LogicalResult expectResized(Operation *op, Value input, int64_t dim) {
  if (failed(expectDims(op, dim, std::min(rankOf(input), rankOf(op->getResult(0))))))
    return failure();
  Shape shape(shapeOf(input));
  shape[dim] = shapeOf(op->getResult(0))[dim];
  return expect(op, "a result", op->getResult(0), shape, elementOf(input));
}

/// Whether start + step * (count - 1) lies in [0, size), computed without overflow.
static bool endsWithin(int64_t start, int64_t step, int64_t count, int64_t size) {
  __int128 last = start + static_cast<__int128>(step) * (count - 1);
  return start >= 0 && start < size && last >= 0 && last < size;
}

// ---- Compute ops

LogicalResult ConstantOp::verify() {
  return require(*this, !rankOf(getResult()) && isa<FloatAttr>(getValue()) == isa<FloatType>(elementOf(getResult())),
                 "must give a scalar, from an f64 for floats and from an i64 otherwise");
}

LogicalResult IotaOp::verify() { return require(*this, rankOf(getResult()) == 1, "must give a vector"); }

LogicalResult ElementwiseOp::verify() {
  bool isSelect = getFn() == "select";
  size_t arity = isSelect ? 3 : isFloatUnary() || isUnary() || isConversion() ? 1 : 2;
  if (getInputs().size() != arity)
    return emitOpError() << getFn() << " takes " << arity << " operands";
  Type element = elementOf(getInputs().back()), boolean = IntegerType::get(getContext(), 1);
  for (auto [position, input] : llvm::enumerate(getInputs()))
    if (failed(expect(*this, "operands", input, shapeOf(getResult()), isSelect && !position ? boolean : element)))
      return failure();
  bool isFloat = isa<FloatType>(element);
  if (((isFloatUnary() || isFloatBinary()) && !isFloat) || (isIntegerBinary() && isFloat) ||
      (getFn() == "random" && !element.isInteger(64)))
    return emitOpError() << getFn() << " is not defined on " << element;
  if (isConversion())
    return require(*this,
                   getFn() == "cast" ||
                       element.getIntOrFloatBitWidth() == elementOf(getResult()).getIntOrFloatBitWidth(),
                   "bitcast must keep the width");
  return expect(*this, "a result", getResult(), shapeOf(getResult()), isComparison() ? boolean : element);
}

LogicalResult ReduceOp::verify() {
  if (failed(expectDims(*this, getDims(), rankOf(getInput()))))
    return failure();
  Shape kept;
  for (auto [dim, size] : llvm::enumerate(shapeOf(getInput())))
    if (!llvm::is_contained(getDims(), dim))
      kept.push_back(size);
  return expectResult(*this, kept);
}

LogicalResult ScanOp::verify() {
  return failure(failed(expectDims(*this, 0, rankOf(getInput()))) || failed(expectResult(*this, shapeOf(getInput()))));
}

LogicalResult SortOp::verify() {
  return failure(failed(expectDims(*this, 0, rankOf(getInput()))) ||
                 failed(expect(*this, "a result", getResult(), shapeOf(getInput()), elementOf(getResult()))));
}

LogicalResult MatmulOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs());
  if (getGroups() && (rhs.size() != 3 || lhs.empty() || !startsWith(lhs.drop_back(), shapeOf(getGroups()))))
    return emitOpError("needs a right operand of rank 3, and a group for each batch of the left one");
  if (!getGroups() && (rhs.size() < 2 || lhs.size() < rhs.size()))
    return emitOpError("needs a right operand of rank 2 or more, and a left one of at least that rank");
  Shape fitting = join((getGroups() ? rhs : lhs).take_front(rhs.size() - 2), {lhs.back(), rhs.back()});
  Type element = elementOf(getLhs());
  bool isWidened = (element.isF16() || element.isBF16()) && elementOf(getResult()).isF32();
  Type result = isWidened ? elementOf(getResult()) : element;
  return failure(failed(expect(*this, "a right operand", getRhs(), fitting, element)) ||
                 failed(expect(*this, "a result", getResult(), join(lhs.drop_back(), rhs.back()), result)));
}

LogicalResult GroupedOuterOp::verify() {
  ArrayRef<int64_t> rows = shapeOf(getGroups()), like = shapeOf(getLike());
  if (like.size() != 3)
    return emitOpError("needs matrices of rank 3");
  Type element = elementOf(getLhs());
  return failure(failed(expect(*this, "a left operand", getLhs(), join(rows, like[1]), element)) ||
                 failed(expect(*this, "a right operand", getRhs(), join(rows, like[2]), element)) ||
                 failed(expect(*this, "a result", getResult(), like, elementOf(getResult()))));
}

LogicalResult RelabelOp::verify() {
  return expect(*this, "a result", getResult(), shapeOf(getInput()), elementOf(getInput()));
}

LogicalResult DequantizeOp::verify() {
  int64_t dim = getDim();
  if (failed(expectDims(*this, dim, std::min(rankOf(getInput()), rankOf(getResult())))))
    return failure();
  Shape shape(shapeOf(getInput()));
  shape[dim] = shapeOf(getResult())[dim];
  return failure(failed(require(*this, getFormat().size() == 6, "needs a format of six numbers")) ||
                 failed(expect(*this, "a result", getResult(), shape, elementOf(getResult()))));
}

LogicalResult MaskedSumOp::verify() {
  ArrayRef<int64_t> mask = shapeOf(getMask()), input = shapeOf(getInput());
  if (mask.size() < 2 || input.size() != mask.size() || !shapeOf(getEnabled()).empty())
    return emitOpError("needs a mask and an input of one rank, 2 or more, and a scalar condition");
  Type element = elementOf(getInput());
  Shape fitting = join(mask.drop_back(2), {mask.back(), input.back()});
  return failure(failed(expect(*this, "an input", getInput(), fitting, element)) ||
                 failed(expect(*this, "a result", getResult(), join(mask.drop_back(), input.back()), element)));
}

static LogicalResult expectBroadcasts(Operation *op, StringRef role, Value value, ArrayRef<int64_t> shape) {
  if (llvm::all_of_zip(shapeOf(value), shape, [](int64_t own, int64_t size) { return own == size || own == 1; }))
    return success();
  return op->emitOpError() << "needs " << role << " that broadcast to [" << shape << "]";
}

static LogicalResult expectMask(Operation *op, ValueRange terms, Region &function) {
  ValueRange masks = terms;
  if (!function.empty()) {
    Block &block = function.front();
    auto isElementOf = [](Value argument, Value term) {
      return argument.getType() == RankedTensorType::get({}, elementOf(term));
    };
    if (terms.empty() || !llvm::all_of_zip(block.getArguments(), terms, isElementOf) || block.empty() ||
        !isa<YieldOp>(block.back()) ||
        !llvm::all_of(block.without_terminator(), [](Operation &step) { return isa<ElementwiseOp, ConstantOp>(step); }))
      return op->emitOpError("needs a mask region that takes an element of each term, and has only elementwise ops");
    masks = block.back().getOperands();
  }
  auto isMask = [](Type type) {
    auto tensor = dyn_cast<RankedTensorType>(type);
    return tensor && (tensor.getElementType().isInteger(1) || isa<FloatType>(tensor.getElementType()));
  };
  return require(op, terms.empty() || (masks.size() == 1 && isMask(masks[0].getType())),
                 "needs one mask, of floats or of i1");
}

/// Checks the operands that attention and its gradient share.
template <typename Op> static LogicalResult expectAttended(Op op) {
  Type element = elementOf(op.getQuery());
  if (!isa<FloatType>(element) || llvm::any_of(op.getOperands(), [](Value operand) { return rankOf(operand) != 4; }))
    return op.emitOpError("needs float operands of rank 4");
  ArrayRef<int64_t> q = shapeOf(op.getQuery()), v = shapeOf(op.getValue());
  if (!varies({q[2], v[2]}) && (v[2] ? q[2] % v[2] : q[2]))
    return op.emitOpError("needs a number of key heads that divides the number of query heads");
  for (Value term : op.getTerms())
    if (failed(expectBroadcasts(op, "terms", term, {q[0], q[2], q[1], v[1]})))
      return failure();
  Value ranges = op.getKeyRanges();
  int64_t bands = ranges && varies(q[1]) ? shapeOf(ranges)[2] : llvm::divideCeilSigned(q[1], 64);
  if (ranges && failed(expectBroadcasts(op, "key ranges", ranges, {q[0], q[2], bands, shapeOf(ranges)[3] == 4 ? 4 : 2})))
    return failure();
  return failure(failed(expect(op, "a key", op.getKey(), {q[0], v[1], v[2], q[3]}, element)) ||
                 failed(expect(op, "a value", op.getValue(), {q[0], v[1], v[2], v[3]}, element)) ||
                 failed(expectMask(op, op.getTerms(), op.getMask())));
}

LogicalResult AttentionOp::verify() {
  if (failed(expectAttended(*this)))
    return failure();
  if (std::optional<int64_t> splits = getSplits()) {
    auto shape = join(join(shapeOf(getQuery()).drop_back(), shapeOf(getValue()).back() + 2), *splits);
    Type wide = elementOf(getQuery()).isF64() ? elementOf(getQuery()) : Float32Type::get(getContext());
    return expect(*this, "a result", getResult(), shape, wide);
  }
  return expectResult(*this, join(shapeOf(getQuery()).drop_back(), shapeOf(getValue()).back()));
}

/// Checks that `found` holds `count` numbers for each query, in the type in which scores are computed.
static LogicalResult expectPerQuery(Operation *op, StringRef role, Value found, Value query, int64_t count) {
  Type wide = elementOf(query).isF64() ? elementOf(query) : Float32Type::get(op->getContext());
  return expect(op, role, found, join(shapeOf(query).drop_back(), count), wide);
}

LogicalResult AttentionStatisticsOp::verify() {
  return failure(failed(expectAttended(*this)) || failed(expectPerQuery(*this, "a result", getResult(), getQuery(), 2)));
}

LogicalResult AttentionGradientOp::verify() {
  if (failed(expectAttended(*this)))
    return failure();
  if (ValueRange saved = getSaved(); !saved.empty())
    if (failed(require(*this, saved.size() == 2, "needs two saved values, or none")) ||
        failed(expectPerQuery(*this, "statistics", saved[0], getQuery(), 2)) ||
        failed(expectPerQuery(*this, "products", saved[1], getQuery(), 1)))
      return failure();
  ArrayRef<int64_t> q = shapeOf(getQuery());
  ArrayRef<int64_t> v = shapeOf(getValue());
  Value operand = getOf() == "query" ? getQuery() : getOf() == "key" ? getKey() : getValue();
  return failure(failed(expect(*this, "a value", getValue(), {q[0], v[1], q[2], v[3]}, elementOf(getQuery()))) ||
                 failed(expect(*this, "a gradient", getGradient(), join(q.drop_back(), v[3]), elementOf(getQuery()))) ||
                 failed(expectResult(*this, shapeOf(operand))));
}

/// Checks that `picked` is what `indices` pick from `input`.
static LogicalResult expectPicked(Operation *op, StringRef role, Value picked, Value input, ValueRange indices,
                                  size_t batch) {
  ArrayRef<int64_t> shape = shapeOf(input);
  if (indices.empty() || batch > shape.size() || batch + indices.size() > shape.size())
    return op->emitOpError("needs at least one index, and a dimension for each after the batch");
  ArrayRef<int64_t> picks = shapeOf(indices.front());
  if (picks.take_front(batch) != shape.take_front(batch) ||
      llvm::any_of(indices, [&](Value index) { return shapeOf(index) != picks; }))
    return op->emitOpError("needs indices of one shape that starts with the batch");
  return expect(op, role, picked, join(picks, shape.drop_front(batch + indices.size())), elementOf(input));
}

LogicalResult GatherOp::verify() {
  return expectPicked(*this, "a result", getResult(), getInput(), getIndices(), getBatch());
}

LogicalResult ScatterOp::verify() {
  return failure(failed(expectPicked(*this, "updates", getUpdates(), getInput(), getIndices(), getBatch())) ||
                 failed(expectResult(*this, shapeOf(getInput()))));
}

// ---- Views

LogicalResult ReshapeOp::verify() {
  if (!varies(*this) && typeOf(getInput()).getNumElements() != getType().getNumElements())
    return emitOpError("must keep the number of elements");
  return expectResult(*this, shapeOf(getResult()));
}

LogicalResult TransposeOp::verify() {
  if (getOrder().size() != shapeOf(getInput()).size() || !isPermutationVector(getOrder()))
    return emitOpError("needs a permutation of the input's dimensions");
  return expectResult(*this, applyPermutation(shapeOf(getInput()), getOrder()));
}

LogicalResult BroadcastOp::verify() {
  if (failed(expectDims(*this, getDims(), rankOf(getResult()))))
    return failure();
  auto kept = llvm::map_to_vector(getDims(), [&](int64_t dim) { return shapeOf(getResult())[dim]; });
  return expect(*this, "an input", getInput(), kept, elementOf(getResult()));
}

LogicalResult SliceOp::verify() {
  if (failed(expectResized(*this, getInput(), getDim())))
    return failure();
  int64_t count = shapeOf(getResult())[getDim()], size = shapeOf(getInput())[getDim()];
  auto start = dyn_cast<IntegerAttr>(getStart());
  return require(*this, !count || !start || varies({count, size}) || endsWithin(start.getInt(), getStep(), count, size),
                 "reads outside its input");
}

LogicalResult WindowsOp::verify() {
  int64_t dim = getDim(), stride = getStride(), dilation = getDilation();
  ArrayRef<int64_t> input = shapeOf(getInput()), result = shapeOf(getResult());
  if (failed(expectDims(*this, dim, std::min(rankOf(getInput()), rankOf(getResult()) - 1))) ||
      failed(expectResult(*this, join(join(input.take_front(dim), result.slice(dim, 2)), input.drop_front(dim + 1)))))
    return failure();
  int64_t windows = result[dim], taps = result[dim + 1];
  bool inside = varies({windows, taps, input[dim]}) || (endsWithin(0, stride, windows, input[dim]) &&
                                                        endsWithin(stride * (windows - 1), dilation, taps, input[dim]));
  return require(*this, stride > 0 && dilation > 0 && (!windows || !taps || inside), "reads outside its input");
}

LogicalResult ConcatOp::verify() {
  int64_t total = 0;
  for (Value input : getInputs()) {
    if (failed(expectResized(*this, input, getDim())))
      return failure();
    total += std::max<int64_t>(shapeOf(input)[getDim()], 0);
  }
  return require(*this, !getInputs().empty() && (varies(*this) || total == shapeOf(getResult())[getDim()]),
                 "needs inputs whose sizes add up to the result's");
}

LogicalResult BarrierOp::verify() { return expectResult(*this, shapeOf(getInput())); }

LogicalResult PinOp::verify() { return expectResult(*this, shapeOf(getInput())); }

// ---- Layout ops

LogicalResult ToGlobalOp::verify() { return expectResult(*this, shapeOf(getInput())); }

LogicalResult BoxingOp::verify() {
  if (!hasLayout(getInput()) || !hasLayout(getResult()))
    return emitOpError("needs a layout on both sides");
  return expectResult(*this, shapeOf(getInput()));
}

static LogicalResult expectShards(Operation *op, ValueRange shards, Value whole, LayoutAttr layout) {
  for (Value shard : shards)
    if (rankOf(shard) != rankOf(whole) || elementOf(shard) != elementOf(whole))
      return op->emitOpError("needs shards with the dimensions and the element type of the whole");
  return layout.verifyEncoding(shapeOf(whole), elementOf(whole), [&] { return op->emitOpError(); });
}

LogicalResult ToLocalOp::verify() {
  if (!llvm::is_contained(getLayout().getPlacement().getRanks(), getRank()))
    return emitOpError("needs a rank of its layout");
  return expectShards(*this, getResult(), getInput(), getLayout());
}

LogicalResult FromLocalOp::verify() {
  if (getShards().size() != getLayout().getPlacement().getRanks().size())
    return emitOpError("needs one shard for each rank");
  return expectShards(*this, getShards(), getResult(), getLayout());
}

// ---- Ops of partitioned programs

LogicalResult DynamicSliceOp::verify() {
  if (failed(expectResized(*this, getInput(), getDim())))
    return failure();
  return require(*this, varies(*this) || shapeOf(getResult())[getDim()] <= shapeOf(getInput())[getDim()],
                 "reads outside its input");
}

LogicalResult ExchangeOp::verify() {
  return require(*this, getTargets().size() == getPieces().size() && getSources().size() == getReceived().size(),
                 "needs peers for each piece that it sends or receives");
}

LogicalResult QuantizeOp::verify() {
  int64_t group = getGroup(), span = getSpan();
  ArrayRef<int64_t> input = shapeOf(getInput());
  if (span <= 0 || span % 4 || group <= 0 || group % span || input.empty() || input.back() % group)
    return emitOpError("needs rows of whole groups, groups of whole spans, and spans of whole words");
  int64_t words = input.back() / group * (group / 4 + 1 + group / span);
  return expect(*this, "a result", getResult(), join(input.drop_back(), words), elementOf(getResult()));
}

LogicalResult PackedMatmulOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs()), result = shapeOf(getResult());
  if (rhs.size() < 3 || lhs.size() + 1 < rhs.size() || result.size() != lhs.size() || !rhs.back())
    return emitOpError("needs panels of rank 3 or more, and a left operand and a result to match");
  int64_t panels = varies(result.back()) ? rhs[rhs.size() - 3] : llvm::divideCeilSigned(result.back(), rhs.back());
  int64_t depth = getFormat() ? rhs[rhs.size() - 2] : lhs.back();
  Shape fitting = join((getGroups() ? rhs : lhs).take_front(rhs.size() - 3), {panels, depth, rhs.back()});
  return failure(failed(expect(*this, "panels", getRhs(), fitting, elementOf(getRhs()))) ||
                 failed(expect(*this, "a result", getResult(), join(lhs.drop_back(), result.back()),
                               elementOf(getResult()))));
}

LogicalResult KernelOp::verifyRegions() {
  if (getNumResults() > 1 && llvm::is_contained({"gemm", "scan", "sort", "scatter"}, getKind()))
    return emitOpError("of this kind has only one result");
  Block &block = getBody().front();
  auto yield = dyn_cast<YieldOp>(block.back());
  return require(*this,
                 llvm::equal(block.getArgumentTypes(), getInputs().getTypes()) && yield &&
                     getNumResults() && llvm::equal(yield.getValues().getTypes(), getResultTypes()),
                 "needs a body that takes its operands and yields its results");
}

LogicalResult AliasOp::verify() {
  int64_t start = getStart();
  if (start < 0 || (!varies(*this) && start > typeOf(getInput()).getNumElements() - getType().getNumElements()))
    return emitOpError("reaches outside its input");
  return expectResult(*this, shapeOf(getResult()));
}
