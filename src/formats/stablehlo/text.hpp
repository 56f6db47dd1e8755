// StableHLO text under construction: named values, and the operations that the writer composes.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/primitives.hpp"

namespace pumice::stablehlo {

/// A value in the text.
struct Named {
  std::string name;
  TensorType type;
};
using Names = std::vector<Named>;

/// "tensor<1x8xf32>"
std::string spelling(const TensorType& type);
/// "%0, %1"
std::string names_of(std::span<const Named> values);
/// "tensor<f32>, tensor<i1>"
std::string types_of(std::span<const Named> values);
/// A string literal, whatever the bytes.
std::string string_literal(std::string_view text);

class Text {
 public:
  /// Adds a region's operations, and gives its results.
  using Body = std::function<Names(const Names& arguments)>;
  struct Region {
    std::vector<TensorType> arguments;
    Body body;
  };

  void line(std::string_view words);
  void indent(int levels) { depth_ += levels; }
  std::string finish() && { return std::move(text_); }

  /// `%n = name operands suffix : (types) -> type`, which is the custom syntax of most operators.
  Named apply(std::string_view name, const Names& operands, TensorType type, std::string_view suffix = "");
  /// The generic syntax.
  Names apply_generic(std::string_view name, const Names& operands, const std::vector<TensorType>& types,
                      std::string_view attributes, const std::vector<Region>& regions = {});
  /// An operator whose result has the type of its last operand.
  Named map(std::string_view name, const Names& operands) { return apply(name, operands, operands.back().type); }

  Named constant(const Literal& value);
  Named filled(Scalar value, const Shape& shape);
  Named filled_like(const Named& x, double value) { return filled(Scalar::of_real(x.type.dtype, value), x.type.shape); }
  Named iota(const Shape& shape, int axis);
  Named compare(std::string_view direction, const Named& a, const Named& b);

  // These leave out an operation that would change nothing.
  Named convert(const Named& x, DType dtype);
  Named reshape(const Named& x, const Shape& shape);
  /// From a scalar, or along axes of size 1.
  Named broadcast(const Named& x, const Shape& shape);
  Named slice(const Named& x, const std::vector<op::Slice::Range>& ranges);
  Named pad(const Named& x, const Named& scalar, const Shape& before, const Shape& after);

 private:
  Named define(std::string_view words, TensorType type);
  Named fresh(TensorType type);

  std::string text_;
  int depth_ = 0;
  int64_t count_ = 0;
};

}  // namespace pumice::stablehlo
