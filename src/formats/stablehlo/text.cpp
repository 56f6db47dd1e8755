// StableHLO text under construction: named values, and the operations that the writer composes.
#include "formats/stablehlo/text.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "formats/stablehlo/element_types.hpp"

namespace pumice::stablehlo {
namespace {

std::string spelling(Scalar value) {
  if (value.dtype() == DType::kBool) return value.bits() != 0 ? "true" : "false";
  if (is_unsigned_integer(value.dtype())) return std::to_string(value.bits());
  if (is_integer(value.dtype())) return std::to_string(value.integer());
  if (!std::isfinite(value.real())) return fmt::format("0x{:0{}X}", value.bits(), 2 * size_of(value.dtype()));
  return fmt::format("{:.{}e}", value.real(), value.dtype() == DType::kF64 ? 16 : 8);  // digits that tell all apart
}

std::string in_hexadecimal(std::span<const std::byte> bytes) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string text(2 * bytes.size(), '0');
  for (size_t i = 0; i < bytes.size(); ++i) {
    text[2 * i] = kDigits[std::to_integer<size_t>(bytes[i]) >> 4];
    text[2 * i + 1] = kDigits[std::to_integer<size_t>(bytes[i]) & 15];
  }
  return text;
}

std::string listed(std::span<const Named> values, std::string (*item)(const Named&)) {
  std::string text;
  for (const Named& value : values) text += (text.empty() ? "" : ", ") + item(value);
  return text;
}

}  // namespace

std::string spelling(const TensorType& type) {
  std::string text = "tensor<";
  for (const Size& size : type.shape) text += fmt::format("{}x", size.constant());
  const auto* element = std::ranges::find(kElementTypes, type.dtype, &std::pair<std::string_view, DType>::second);
  require<UnsupportedError>(!is_small(type.dtype), "{} cannot be written as StableHLO", type.dtype);
  return fmt::format("{}{}>", text, element->first);
}

std::string names_of(std::span<const Named> values) {
  return listed(values, [](const Named& value) { return value.name; });
}

std::string types_of(std::span<const Named> values) {
  return listed(values, [](const Named& value) { return spelling(value.type); });
}

std::string string_literal(std::string_view text) {
  std::string result = "\"";
  for (const char letter : text) {
    const bool is_plain = letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
    result += is_plain ? std::string(1, letter) : fmt::format("\\{:02X}", static_cast<unsigned char>(letter));
  }
  return result + '"';
}

void Text::line(std::string_view words) { text_.append(size_t{2} * depth_, ' ').append(words) += '\n'; }

Named Text::fresh(TensorType type) { return {fmt::format("%{}", count_++), std::move(type)}; }

Named Text::define(std::string_view words, TensorType type) {
  Named value = fresh(std::move(type));
  line(fmt::format("{} = {}", value.name, words));
  return value;
}

Named Text::apply(std::string_view name, const Names& operands, TensorType type, std::string_view suffix) {
  const std::string words = fmt::format("stablehlo.{} {}{} : ({}) -> {}", name, names_of(operands), suffix,
                                        types_of(operands), spelling(type));
  return define(words, std::move(type));
}

Names Text::apply_generic(std::string_view name, const Names& operands, const std::vector<TensorType>& types,
                          std::string_view attributes, const std::vector<Region>& regions) {
  Names results;
  for (const TensorType& type : types) results.push_back(fresh(type));
  std::string open =
      fmt::format("{}{}\"{}\"({})", names_of(results), types.empty() ? "" : " = ", name, names_of(operands));
  for (const Region& region : regions) {
    line(open + (&region == regions.data() ? " ({" : ", {"));
    Names arguments;
    for (const TensorType& type : region.arguments) arguments.push_back(fresh(type));
    const auto declared = [](const Named& value) { return value.name + ": " + spelling(value.type); };
    if (!arguments.empty()) line(fmt::format("^bb0({}):", listed(arguments, declared)));
    indent(1);
    const Names returned = region.body(arguments);
    line(fmt::format("\"stablehlo.return\"({}) : ({}) -> ()", names_of(returned), types_of(returned)));
    indent(-1);
    open = "}";
  }
  line(fmt::format("{}{}{} : ({}) -> ({})", open, regions.empty() ? "" : ")",
                   attributes.empty() ? "" : fmt::format(" {{{}}}", attributes), types_of(operands),
                   types_of(results)));
  return results;
}

Named Text::constant(const Literal& value) {
  const TensorType type{value.dtype(), to_shape(value.shape())};
  if (value.size() == 1) return filled(value[0], type.shape);
  // Releases of MLIR disagree on how booleans are packed.
  if (type.dtype == DType::kBool) {
    const Named bytes = constant(Literal(DType::kU8, value.shape(), value.bytes(), nullptr));
    return compare("NE", bytes, filled_like(bytes, 0));
  }
  const std::string elements = value.size() == 0 ? "" : "\"0x" + in_hexadecimal(value.bytes()) + '"';
  return define(fmt::format("stablehlo.constant dense<{}> : {}", elements, spelling(type)), type);
}

Named Text::filled(Scalar value, const Shape& shape) {
  const TensorType type{value.dtype(), shape};
  return define(fmt::format("stablehlo.constant dense<{}> : {}", spelling(value), spelling(type)), type);
}

Named Text::iota(const Shape& shape, int axis) {
  const TensorType type{DType::kI32, shape};
  return define(fmt::format("stablehlo.iota dim = {} : {}", axis, spelling(type)), type);
}

Named Text::compare(std::string_view direction, const Named& a, const Named& b) {
  return apply(fmt::format("compare {},", direction), {a, b}, {DType::kBool, a.type.shape});
}

Named Text::convert(const Named& x, DType dtype) {
  if (x.type.dtype == dtype) return x;
  return dtype == DType::kBool ? compare("NE", x, filled_like(x, 0)) : apply("convert", {x}, {dtype, x.type.shape});
}

Named Text::reshape(const Named& x, const Shape& shape) {
  return x.type.shape == shape ? x : apply("reshape", {x}, {x.type.dtype, shape});
}

Named Text::broadcast(const Named& x, const Shape& shape) {
  if (x.type.shape == shape) return x;
  return apply("broadcast_in_dim", {x}, {x.type.dtype, shape},
               fmt::format(", dims = {}", axis_range(0, x.type.rank())));
}

Named Text::slice(const Named& x, const std::vector<op::Slice::Range>& ranges) {
  std::vector<std::string> bounds;
  TensorType type{x.type.dtype, {}};
  Axes reversed;
  for (const auto& [start, count, step] : ranges) {
    if (step < 0) reversed.push_back(type.rank());
    type.shape.push_back(count);
    const Size last = start + (count - 1) * step;
    bounds.push_back(count == 0 ? "0:0"
                                : fmt::format("{}:{}:{}", min(start, last), max(start, last) + 1, std::abs(step)));
  }
  const Named part = type == x.type ? x : apply("slice", {x}, type, fmt::format(" [{}]", fmt::join(bounds, ", ")));
  return reversed.empty() ? part : apply("reverse", {part}, type, fmt::format(", dims = {}", reversed));
}

Named Text::pad(const Named& x, const Named& scalar, const Shape& before, const Shape& after) {
  TensorType type = x.type;
  for (int axis = 0; axis < type.rank(); ++axis) type.shape[axis] = before[axis] + type.shape[axis] + after[axis];
  return apply("pad", {x, scalar}, type,
               fmt::format(", low = {}, high = {}, interior = {}", to_string(before), to_string(after),
                           to_string(Shape(before.size()))));
}

}  // namespace pumice::stablehlo
