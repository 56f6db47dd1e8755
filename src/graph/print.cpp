// The intermediate representation as text, for people and tests.
#include "graph/print.hpp"

#include <fmt/ranges.h>

#include "base/visit.hpp"

namespace pumice {
namespace {

constexpr size_t kMaxPrintedElements = 8;

std::string joined(const auto& items, const auto& to_text) {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : ", ").append(to_text(item));
  return text;
}

std::string ref_text(Ref ref) {
  return ref.result == 0 ? fmt::format("%{}", ref.node) : fmt::format("%{}.{}", ref.node, ref.result);
}

std::string window_text(const Window& window) {
  return joined(window, [](const WindowAxis& axis) {
    return fmt::format("{} stride {} dilation {} pad {}:{}", axis.size, axis.stride, axis.dilation, axis.pad_before,
                       axis.pad_after);
  });
}

std::string literal_text(const Literal& literal) {
  if (literal.size() > kMaxPrintedElements) return "...";
  if (is_float(literal.dtype())) return fmt::format("{:g}", fmt::join(literal.reals(), ", "));
  return fmt::format("{}", fmt::join(literal.integers(), ", "));
}

// What the result type does not already show.
std::string attributes_text(const Primitive& primitive) {
  return match(
      primitive,  //
      [](const op::Constant& constant) { return literal_text(constant.value); },
      [](const op::Sizes& sizes) { return fmt::format("{}", fmt::join(sizes.values, ", ")); },
      [](const op::ReadSizes& read) { return format_as(Size::symbol_from_zero(read.first_symbol)); },
      [](const op::Transpose& transpose) { return fmt::format("{}", fmt::join(transpose.permutation, ", ")); },
      [](const op::Slice& slice) {
        return joined(slice.ranges, [](const auto& range) { return fmt::format("{}::{}", range.start, range.step); });
      },
      [](const op::Pad& pad) { return "before " + to_string(pad.before); },
      [](const op::Concat& concat) { return fmt::format("axis {}", concat.axis); },
      [](const op::Gather& gather) {
        return fmt::format("axis {}{}", gather.axis, gather.bounds == op::Gather::Bounds::kClamped ? ", clamped" : "");
      },
      [](const op::Scatter& scatter) { return fmt::format("axis {}", scatter.axis); },
      [](const op::Scan& scan) { return fmt::format("{} along {}", scan.op, scan.axis); },
      [](const op::Reduce& reduce) { return fmt::format("{} over {}", reduce.op, fmt::join(reduce.axes, ", ")); },
      [](const op::Convolution& conv) { return fmt::format("{}, groups {}", window_text(conv.window), conv.groups); },
      [](const op::Pool& pool) { return fmt::format("{} over {}", pool.op, window_text(pool.window)); },
      [](const op::Attention& attention) {
        return fmt::format("scale {:g}, fill {:g}{}", attention.scale, attention.fill,
                           attention.zero_nan_rows ? ", zero NaN rows" : "");
      },
      [](const auto&) { return std::string(); });
}

std::string graph_text(const Graph& graph, const std::string& indent) {
  std::string text;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    text += fmt::format("{}%{} = {}({}) : {}", indent, index, to_string(node.primitive),
                        joined(node.operands, ref_text), fmt::join(node.types, ", "));
    text += node.name.empty() ? "\n" : fmt::format("  # {:?}\n", node.name);
    for (const Graph& region : node.regions)
      text += fmt::format("{0}{{\n{1}{0}}}\n", indent, graph_text(region, indent + "  "));
  }
  return text + fmt::format("{}return {}\n", indent, joined(graph.results, ref_text));
}

}  // namespace

std::string to_string(const Primitive& primitive) {
  const std::string attributes = attributes_text(primitive);
  return attributes.empty() ? std::string(name_of(primitive)) : fmt::format("{}{{{}}}", name_of(primitive), attributes);
}

std::string to_string(const Graph& graph) { return graph_text(graph, ""); }

std::string to_string(const Function& function) {
  std::string text = fmt::format("function {:?}({:?}) -> ({:?})\n", function.name,
                                 fmt::join(function.parameter_names, ", "), fmt::join(function.result_names, ", "));
  if (function.symbol_count > 0) text += fmt::format("  symbols {}\n", function.symbol_count);
  for (const Guard& guard : function.guards) text += fmt::format("  assume {}\n", guard);
  return text + graph_text(function.body, "  ");
}

}  // namespace pumice
