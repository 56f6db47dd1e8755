// Keeps quantised constants packed where the graph would otherwise have them expanded: under a cast, or a gather.
#include "base/integers.hpp"
#include "graph/composites/gguf_blocks.hpp"
#include "graph/composites/quantization.hpp"
#include "graph/composites/shapes.hpp"
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// Gathers the bytes and their scales, and decodes only those.
Value gather_packed(Value value, const QuantizedLiteral& table, const QuantizedLiteral::Scaling& scaling) {
  const int axis = value.as<op::Gather>()->axis;
  const op::Gather::Bounds bounds = value.as<op::Gather>()->bounds;
  const int per_byte = 8 / small_type(table.code).bits;
  if (per_byte > 1 && (axis + 1 == std::ssize(table.shape) || table.shape.back() % per_byte != 0)) return value;
  Builder& builder = value.builder();
  const Value indices = value.operand(1);

  std::vector<int64_t> shape = table.shape;
  shape.back() /= per_byte;
  const Value bytes = gather(builder.constant(table.codes.reshaped(shape)), indices, axis, bounds);

  for (size_t i = 0; i < shape.size(); ++i) shape[i] = ceil_div(table.shape[i], scaling.block[i]);
  Value boxes = cast(indices, DType::kI32);
  if (bounds == op::Gather::Bounds::kChecked)
    boxes = select(boxes < 0, boxes + static_cast<double>(table.shape[axis]), boxes);
  boxes = shape[axis] == 1 ? with_rank(index_scalar(builder, 0), indices.rank())
                           : boxes / static_cast<double>(scaling.block[axis]);
  const auto gathered = [&](const Literal& parameter) {
    if (parameter.size() == 1) return builder.constant(parameter);
    return gather(builder.constant(parameter.reshaped(shape)), boxes, axis, op::Gather::Bounds::kClamped);
  };
  std::vector<int64_t> block = scaling.block;
  block.insert(block.erase(block.begin() + axis), indices.rank(), shape[axis] == 1 ? kWholeAxis : 1);
  return dequantize(per_byte == 1 ? bytes : unpack(bytes, table.code), gathered(scaling.scales),
                    gathered(scaling.zero_points), block, table.dtype);
}

// The same for blocks, which bring their scales along.
Value gather_blocks(Value value, const QuantizedLiteral& table) {
  const auto [axis, bounds] = *value.as<op::Gather>();
  if (axis + 1 == std::ssize(table.shape)) return value;
  std::vector<int64_t> shape = table.shape;
  shape.back() = shape.back() / table.block_type->elements * table.block_type->bytes;
  const Value bytes = gather(value.builder().constant(table.codes.reshaped(shape)), value.operand(1), axis, bounds);
  return decode_gguf_blocks(reshape(bytes, {element_count(bytes.shape())}), table.block_type->name, value.shape(),
                            table.dtype);
}

// A choice among matrices is for a matmul, which reads them where they lie (see plan::OperandLookup).
bool chooses_matrices(Value value) {
  return *value.as<op::Gather>() == op::Gather{0, op::Gather::Bounds::kClamped} && value.operand(0).rank() == 3;
}

Value keep_packed(Value value) {
  const auto* source = value.node().operands.empty() ? nullptr : value.operand(0).as<op::Dequantize>();
  if (!source || !source->value->has_scales()) return value;
  if (value.as<op::Gather>()) {
    if (chooses_matrices(value)) return value;
    const QuantizedLiteral& table = *source->value;
    return table.scaling ? gather_packed(value, table, *table.scaling) : gather_blocks(value, table);
  }
  if (!value.is(ScalarOp::kCast) || source->value->dtype != DType::kF32 || !is_half(value.dtype())) return value;
  QuantizedLiteral retyped = *source->value;
  retyped.dtype = value.dtype();
  return quantized_constant(value.builder(), std::move(retyped));
}

}  // namespace

Graph keep_constants_packed(Graph graph, const Context& context) {
  return Rewriter(std::move(graph), context, keep_constants_packed).run(keep_packed);
}

}  // namespace pumice::passes
