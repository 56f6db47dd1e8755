// Writes a module file: imports each function for all its sizes at once, and lists it all in the manifest.
#include <fmt/ranges.h>

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/log.hpp"
#include "base/visit.hpp"
#include "formats/module/graphs.hpp"
#include "formats/module/module_file.hpp"
#include "formats/onnx/import.hpp"
#include "graph/fixed_inputs.hpp"

namespace pumice::module_file {
namespace {

Json json_tensor(const TensorInfo& tensor) {
  const auto json_dimension = [](const Dimension& dimension) {
    return match(
        dimension, [](std::monostate) { return Json("null"); }, [](int64_t size) { return std::to_string(size); },
        [](const std::string& name) { return json_text(name); });
  };
  const auto json_label = [](const auto& label) {
    return match(
        label, [](int64_t number) { return std::to_string(number); },
        [](const std::string& text) { return json_text(text); });
  };
  Members members = {{"name", json_text(tensor.name)},
                     {"dtype", json_text(name_of(tensor.dtype))},
                     {"shape", tensor.shape ? json_array(*tensor.shape, json_dimension) : "null"}};
  if (const std::optional<Labels>& labels = tensor.labels)
    members.emplace_back(labels->of == Labels::Of::kColumns ? "column_labels" : "labels",
                         json_array(labels->values, json_label));
  return json_object(members);
}

// A symbol for each open axis, since one name may stand for two sizes in a call.
std::vector<Argument> general_arguments(std::span<const TensorInfo> inputs, const SizePolicy& policy) {
  int symbols = 0;
  std::vector<Argument> arguments;
  for (const TensorInfo& input : inputs) {
    Argument& argument = arguments.emplace_back(Argument{{input.dtype, {}}});
    for (const Dimension& dimension : input.shape.value()) {
      const auto* fixed = std::get_if<int64_t>(&dimension);
      argument.type.shape.push_back(fixed ? Size(*fixed) : Size::symbol_from_zero(symbols++));
    }
    if (!policy.size_inputs.contains(input.name)) continue;
    argument.sizes.emplace(element_count(argument.type.shape).constant());
    for (Size& size : *argument.sizes) size = Size::symbol_from_zero(symbols++);
  }
  return arguments;
}

Json json_pattern(std::span<const Size> sizes) {
  return json_array(sizes, [](const Size& size) {
    if (size.is_constant()) return std::to_string(size.constant());
    Members members = {{"symbol", std::to_string(size.symbol_index())}};
    if (size.bounds().low == 0) members.emplace_back("from_zero", "true");
    return json_object(members);
  });
}

// A region's guards need hold only if it runs. A reader sees to that by asking for the region's condition, which it
// cannot do from inside another region, or for sizes that are only known once the graph runs.
class RegionGuards {
 public:
  explicit RegionGuards(const Function& function) : function_(function) {
    for (const auto& [kind, left, right, likely, otherwise] : function.choices)
      is_choice_read_.push_back(is_read(left) || is_read(right) || is_read(likely) || is_read(otherwise));
  }

  bool can_be_checked(const Graph& graph, int depth = 0) const {
    const auto is_checkable = [&](const Guard& guard) {
      return depth == 1 && !is_read(guard.left) && !is_read(guard.right);
    };
    return std::ranges::all_of(graph.guards, is_checkable) && std::ranges::all_of(graph.nodes, [&](const Node& node) {
             return std::ranges::all_of(node.regions,
                                        [&](const Graph& region) { return can_be_checked(region, depth + 1); });
           });
  }

 private:
  bool is_read(const Size& size) const {
    bool is_found = false;
    for_each_symbol(size, [&](int symbol) {
      is_found = is_found || (symbol < 0 ? is_choice_read_[-1 - symbol] : symbol >= function_.symbol_count);
    });
    return is_found;
  }

  const Function& function_;
  std::vector<bool> is_choice_read_;
};

/// Why no graph can stand for a function.
struct Obstacle {
  std::string reason;
};

std::variant<Function, Obstacle> import_without_guessing(const Source& source, std::span<const Argument> arguments,
                                                         const Evaluator& evaluator) try {
  const BuildGraph build = [&](Builder& builder, const std::vector<Value>& inputs) {
    // A node that is added now gets the name of the source's node that was being built.
    const auto where = [&] { return builder.iota(0).node().name; };
    try {
      return source.build(builder, inputs);
    } catch (const NeedsSpecialization& needs) {
      if (needs.values_of.empty()) fail<UnsupportedError>("node {:?} has another graph for each size", where());
      fail<UnsupportedError>("node {:?} has another graph for each value of the input {:?}", where(),
                             source.inputs().at(needs.values_of[0]).name);
    } catch (const NeedsHost&) {
      fail<UnsupportedError>("the form of node {:?} depends on sizes or on values that are computed", where());
    }
  };
  Function function = import(*make_source(source.inputs(), source.outputs(), build), arguments, evaluator,
                             Reading::kAll, Guessing::kNone);
  // With no script, the source itself needs the guards of all its regions to hold.
  if (source.has_script() && !RegionGuards(function).can_be_checked(function.body))
    return Obstacle{"a branch or a loop suits only some of its sizes"};
  return function;
} catch (const std::bad_alloc&) {
  throw;
} catch (const std::exception& error) {  // not only ours: a front end may be written in Python
  check_cancelled();
  return Obstacle{error.what()};
}

// A source has one case, for all its sizes, unless it came from a module of version 1. Each graph is written as soon as
// it is imported, since a front end may copy the weights for it.
std::variant<Json, Obstacle> json_cases(const Source& source, const Signature& signature, const Evaluator& evaluator,
                                        ContainerWriter& container) {
  if (!std::ranges::all_of(signature.inputs, [](const TensorInfo& input) { return input.shape.has_value(); }))
    return Obstacle{"the number of axes of an input is not declared"};
  std::vector<std::vector<Argument>> patterns = source.cases();
  if (patterns.empty()) patterns.push_back(general_arguments(signature.inputs, source.size_policy()));
  std::vector<Json> cases;
  Obstacle obstacle;
  for (const std::vector<Argument>& arguments : patterns) {
    std::variant<Function, Obstacle> imported = import_without_guessing(source, arguments, evaluator);
    auto* function = std::get_if<Function>(&imported);
    if (!function) {  // of several cases, this is one that the weights which are now fixed do not fit
      obstacle = std::get<Obstacle>(imported);
      continue;
    }
    std::vector<Ref> results;
    for (const size_t output : signature.outputs) results.push_back(function->body.results.at(output));
    function->body = extract(function->body, results, true);

    const auto json_shape = [](const Argument& argument) { return json_pattern(argument.type.shape); };
    const auto json_values = [](const Argument& argument) {
      return argument.sizes ? json_pattern(*argument.sizes) : "null";
    };
    Members members = {{"shapes", json_array(arguments, json_shape)},
                       {"graph", json_extent(container.add(write_graph(*function, container)))}};
    if (!source.size_policy().size_inputs.empty()) members.emplace_back("values", json_array(arguments, json_values));
    cases.push_back(json_object(members));
  }
  if (cases.empty()) return obstacle;
  return json_array(cases);
}

Json json_onnx(const formats::Storage& storage, const std::map<std::string, Literal>& weights,
               ContainerWriter& container) {
  const Json model = json_extent(container.add(storage.model()));
  const Json files = json_array(storage.externals(), [&](const auto& file) {
    return json_object({{"location", json_text(file.first)}, {"data", json_extent(container.add(file.second))}});
  });
  const auto json_weight = [&](const auto& weight) {
    return json_object({{"name", json_text(weight.first)}, {"value", json_literal(weight.second, container)}});
  };
  return json_object({{"model", model}, {"files", files}, {"weights", json_array(weights, json_weight)}});
}

Json json_function(const Bundle::Function& function, const Signature& signature, Form form, const Evaluator& evaluator,
                   ContainerWriter& container) {
  const Source& source = *function.source;
  Members members = {{"name", json_text(function.name)}};
  if (!function.nesting.empty()) members.emplace_back("nesting", json_text(function.nesting));

  std::map<std::string, Literal> weights;
  const formats::Storage* original = onnx::storage_of(without_fixed_inputs(source, weights));
  if (original == nullptr || form == Form::kGraphs) {
    const std::variant<Json, Obstacle> cases = json_cases(source, signature, evaluator, container);
    const auto* obstacle = std::get_if<Obstacle>(&cases);
    if (!obstacle) {
      const auto json_output = [&](size_t index) { return json_tensor(source.outputs()[index]); };
      members.emplace_back("inputs", json_array(source.inputs(), json_tensor));
      members.emplace_back("outputs", json_array(signature.outputs, json_output));
      members.emplace_back("cases", std::get<Json>(cases));
      members.emplace_back("size_inputs", json_array(source.size_policy().size_inputs, json_text));
      members.emplace_back("source_nodes", json_array(source.node_types(), [](const auto& node) {
                             return json_object({{"name", json_text(node.first)}, {"type", json_text(node.second)}});
                           }));
      return json_object(members);
    }
    require<UnsupportedError>(original != nullptr,
                              "the function {:?} cannot be saved with open sizes: {}. Give it inputs of fixed sizes",
                              function.name, obstacle->reason);
    log_message(LogLevel::kDebug, fmt::format("the model is saved in ONNX's own form: {}", obstacle->reason));
  }
  members.emplace_back("onnx", json_onnx(*original, weights, container));
  return json_object(members);
}

}  // namespace

Image write(const Bundle& bundle, std::span<const Signature> signatures, Form form, const Evaluator& evaluator) {
  ContainerWriter container;
  std::vector<Json> functions;
  for (size_t i = 0; i < signatures.size(); ++i)
    functions.push_back(json_function(bundle.functions.at(i), signatures[i], form, evaluator, container));

  const auto json_variable = [&](const Variable& variable) {
    return json_object(
        {{"name", json_text(variable.name)}, {"value", json_literal(variable.initial_value, container)}});
  };
  const auto json_dim = [](const auto& dim) {
    return json_object({{"name", json_text(dim.first)}, {"size", std::to_string(dim.second)}});
  };
  const auto json_link = [](const auto& link) {
    return json_object({{"output", json_text(link.first)}, {"input", json_text(link.second)}});
  };
  const auto json_hints = [](const TuningHints& hints) {
    const auto json_words = [](const auto& words) { return fmt::format("[{}]", fmt::join(words, ",")); };
    return json_object({{"device", json_text(hints.device)}, {"winners", json_array(hints.winners, json_words)}});
  };
  Members manifest = {{"producer", json_text("pumice " PUMICE_VERSION)},
                      {"functions", json_array(functions)},
                      {"variables", json_array(bundle.variables, json_variable)},
                      {"dims", json_array(bundle.saved.dims, json_dim)},
                      {"state", json_array(bundle.saved.state, json_link)},
                      {"snapshot", json_array(bundle.saved.snapshot, json_variable)},
                      {"tuning", json_array(bundle.saved.tuning, json_hints)}};
  if (bundle.saved.precision == Precision::kF16) manifest.emplace_back("precision", json_text("f16"));
  if (bundle.saved.outputs) manifest.emplace_back("outputs", json_array(*bundle.saved.outputs, json_text));
  return std::move(container).finish(json_object(manifest));
}

}  // namespace pumice::module_file
