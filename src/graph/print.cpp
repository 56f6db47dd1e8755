// The intermediate representation as text, for people and tests. parse.hpp describes the syntax.
#include "graph/print.hpp"

#include <fmt/ranges.h>

#include "graph/attributes.hpp"
#include "graph/parse.hpp"

namespace pumice {
namespace {

constexpr size_t kMaxPrintedElements = 8;

std::string listed(const auto& items, const auto& to_text, std::string_view separator = ", ") {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : separator).append(to_text(item));
  return text;
}

std::string ref_text(Ref ref) {
  return ref.result == 0 ? fmt::format("%{}", ref.node) : fmt::format("%{}.{}", ref.node, ref.result);
}

// With the fewest digits that read back as the same number.
std::string scalar_text(Scalar scalar) {
  if (scalar.dtype() == DType::kF64) return fmt::format("{}", scalar.real());
  if (is_float(scalar.dtype()) || is_small(scalar.dtype())) return fmt::format("{}", static_cast<float>(scalar.real()));
  return scalar.dtype() == DType::kU64 ? std::to_string(scalar.bits()) : std::to_string(scalar.integer());
}

std::string elements_text(const Literal& literal) {
  if (literal.size() > kMaxPrintedElements) return "...";
  return listed(axis_range(0, static_cast<int>(literal.size())),
                [&](int index) { return scalar_text(literal[index]); });
}

class AttributePrinter {
 public:
  template <typename Kind>
  static std::string attributes(const Kind& primitive) {
    return members(primitive, true);
  }
  static std::string attributes(const op::Constant& constant) { return elements_text(constant.value); }
  static std::string attributes(const op::Dequantize& constant) { return attributes(*constant.value); }
  static std::string attributes(const op::Sizes& sizes) { return fmt::format("{}", fmt::join(sizes.values, ", ")); }
  static std::string attributes(const op::Elementwise& /*elementwise*/) { return ""; }

 private:
  template <typename Record>
  static std::string members(Record record, bool has_result_type) {
    std::vector<std::string> defaults;
    const auto note_default = [&](const char* /*key*/, const auto& member) { defaults.push_back(text(member)); };
    auto empty = blank<Record>();
    describe(empty, note_default);

    std::vector<std::string> printed;
    auto next_default = defaults.begin();
    const auto print = [&](std::string_view key, const auto& member) {
      const std::string& usual = *next_default++;
      if (has_result_type && is_shown_by_type(key)) return;
      const std::string value = text(member);
      if (value != usual || key == "function" || key == "axis") printed.push_back(fmt::format("{}={}", key, value));
    };
    describe(record, print);
    return fmt::format("{}", fmt::join(printed, ", "));
  }

  template <typename T>
  static std::string text(const T& value) {
    if constexpr (fmt::is_formattable<T>::value) {
      return fmt::format("{}", value);
    } else {
      return '{' + members(value, false) + '}';
    }
  }
  static std::string text(op::Gather::Bounds bounds) {
    return std::string(kBoundsNames.at(static_cast<size_t>(bounds)));
  }
  static std::string text(const BlockType* type) { return type != nullptr ? std::string(type->name) : ""; }
  static std::string text(const Literal& literal) {
    return fmt::format("{}{}{{{}}}", literal.dtype(), to_string(literal.shape()), elements_text(literal));
  }
  template <typename T>
  static std::string text(const std::optional<T>& value) {
    return value ? text(*value) : "";
  }
  template <typename T>
  static std::string text(const std::vector<T>& items) {
    return '[' +
           listed(
               items, [](const T& item) { return text(item); },
               std::is_class_v<T> && !std::is_same_v<T, Size> ? ", " : ",") +
           ']';
  }
};

std::string guards_text(std::span<const Guard> guards, const std::string& indent) {
  return listed(guards, [&](const Guard& guard) { return fmt::format("{}assume {}\n", indent, guard); }, "");
}

std::string choice_text(const Choice& choice) {
  if (choice.kind == Choice::Kind::kBroadcast) return fmt::format("broadcast({}, {})", choice.left, choice.right);
  return fmt::format("choose({} <= {}, {}, {})", choice.left, choice.right, choice.likely, choice.otherwise);
}

std::string graph_text(const Graph& graph, const std::string& indent) {
  std::string text = guards_text(graph.guards, indent);
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    text += fmt::format("{}%{} = {}({}) : {}", indent, index, to_string(node.primitive),
                        listed(node.operands, ref_text), fmt::join(node.types, ", "));
    text += node.name.empty() ? "\n" : fmt::format("  # {:?}\n", node.name);
    for (const Graph& region : node.regions)
      text += fmt::format("{0}{{\n{1}{0}}}\n", indent, graph_text(region, indent + "  "));
  }
  return text + fmt::format("{}return {}\n", indent, listed(graph.results, ref_text));
}

}  // namespace

std::string to_string(const Primitive& primitive) {
  const std::string attributes =
      std::visit([](const auto& kind) { return AttributePrinter::attributes(kind); }, primitive);
  return attributes.empty() ? std::string(name_of(primitive)) : fmt::format("{}{{{}}}", name_of(primitive), attributes);
}

std::string to_string(const Graph& graph) { return graph_text(graph, ""); }

std::string to_string(const Function& function) {
  std::string text = fmt::format("function {:?}({:?}) -> ({:?})\n", function.name,
                                 fmt::join(function.parameter_names, ", "), fmt::join(function.result_names, ", "));
  if (function.symbol_count > 0) text += fmt::format("  symbols {}\n", function.symbol_count);
  for (size_t position = 0; position < function.choices.size(); ++position)
    text += fmt::format("  let c{} = {}\n", position, choice_text(function.choices[position]));
  return text + guards_text(function.guards, "  ") + graph_text(function.body, "  ");
}

}  // namespace pumice
