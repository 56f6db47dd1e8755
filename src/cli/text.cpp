// Showing sizes and tensors to people.
#include "cli/text.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace pumice::cli {
namespace {

using formats::Tensor;

constexpr size_t kMostShownWhole = 64;  // elements
constexpr size_t kEdge = 3;             // what is shown at each end of a larger tensor's axes
constexpr size_t kIndent = 2;

std::string brief(Scalar value) {
  return is_float(value.dtype()) ? fmt::format("{:.4g}", value.real()) : formats::text_of(value);
}

/// The part of `tensor` from `axis` on, which is the `count` elements from `first`.
std::string nested(const Tensor& tensor, size_t axis, size_t first, size_t count) {
  if (axis == tensor.shape.size()) return brief(tensor.at(first));
  const auto length = static_cast<size_t>(tensor.shape[axis]);
  const bool is_innermost = axis + 1 == tensor.shape.size();
  const size_t edge = axis + 2 >= tensor.shape.size() ? kEdge : 1;
  std::vector<std::string> parts;
  for (size_t index = 0; index < length; ++index) {
    if (tensor.size() > kMostShownWhole && index == edge && length > 2 * edge + 1) {
      parts.emplace_back("...");
      index = length - edge;
    }
    parts.push_back(nested(tensor, axis + 1, first + index * (count / length), count / length));
  }
  return fmt::format("[{}]", fmt::join(parts, is_innermost ? ", " : ",\n" + std::string(kIndent + axis + 1, ' ')));
}

std::string position_of(const Tensor& tensor, size_t index) {
  std::vector<size_t> position(tensor.shape.size());
  for (size_t axis = position.size(); axis > 0; index /= tensor.shape[--axis]) {
    position[axis - 1] = index % tensor.shape[axis - 1];
  }
  return fmt::format("[{}]", fmt::join(position, ","));
}

std::string summary(const Tensor& tensor) {
  size_t lowest = 0;
  size_t highest = 0;
  size_t numbers = 0;
  double sum = 0;
  for (size_t index = 0; index < tensor.size(); ++index) {
    const double value = tensor.at(index).real();
    if (std::isnan(value)) continue;
    if (numbers == 0 || value < tensor.at(lowest).real()) lowest = index;
    if (numbers == 0 || value > tensor.at(highest).real()) highest = index;
    sum += value;
    ++numbers;
  }
  if (numbers == 0) return "all are NaN";
  return fmt::format("highest {} at {}, lowest {} at {}, mean {:.4g}{}", brief(tensor.at(highest)),
                     position_of(tensor, highest), brief(tensor.at(lowest)), position_of(tensor, lowest),
                     sum / static_cast<double>(numbers),
                     numbers < tensor.size() ? fmt::format(", {} NaN", tensor.size() - numbers) : "");
}

}  // namespace

std::string byte_size(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB"};
  double size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.1f} {}", size, kUnits[unit]);
}

std::string type_of(const Tensor& tensor) { return fmt::format("{}[{}]", tensor.dtype, fmt::join(tensor.shape, ",")); }

std::string elements_of(const Tensor& tensor) {
  const std::string indent(kIndent, ' ');
  const std::string text = indent + (tensor.size() == 0 ? "[]" : nested(tensor, 0, 0, tensor.size())) + "\n";
  return tensor.size() > kMostShownWhole ? text + indent + summary(tensor) + "\n" : text;
}

}  // namespace pumice::cli
