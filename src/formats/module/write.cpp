// Writes a module file: imports each function for the calls that it is to serve, and lists it all in the manifest.
#include <fmt/ranges.h>

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/log.hpp"
#include "base/visit.hpp"
#include "formats/module/graphs.hpp"
#include "formats/module/module_file.hpp"
#include "formats/onnx/import.hpp"
#include "graph/builder.hpp"

namespace pumice::module_file {
namespace {

Json json_tensor(const TensorInfo& tensor) {
  const auto json_dimension = [](const Dimension& dimension) {
    return match(
        dimension, [](std::monostate) { return Json("null"); }, [](int64_t size) { return std::to_string(size); },
        [](const std::string& name) { return json_text(name); });
  };
  return json_object({{"name", json_text(tensor.name)},
                      {"dtype", json_text(name_of(tensor.dtype))},
                      {"shape", tensor.shape ? json_array(*tensor.shape, json_dimension) : "null"}});
}

Json json_shape(const Argument& argument) {
  return json_array(argument.type.shape, [](const Size& size) {
    if (size.is_constant()) return std::to_string(size.constant());
    return json_object({{"symbol", std::to_string(size.symbol_index())}});
  });
}

/// One function's graphs. Each is written as soon as it is imported, since a front end may copy the weights for it.
class Cases {
 public:
  Cases(const Source& source, const Coverage& coverage, const Evaluator& evaluator, ContainerWriter& container)
      : source_(source), coverage_(coverage), evaluator_(evaluator), container_(container) {}

  /// If no graph can stand for the function, writes nothing, and gives the reason.
  std::optional<std::string> write() {
    std::string obstacle = "the number of axes of an input is not declared";
    std::optional<size_t> spelling;
    for (size_t i = 0; i < coverage_.general.size(); ++i) {
      const std::optional<std::string> failure = try_to_add(coverage_.general[i]);
      if (failure) obstacle = *failure;
      if (!failure && !spelling) spelling = i;
    }
    if (!spelling) return obstacle;
    for (const Coverage::Calls& call : coverage_.special) try_to_add(call[*spelling]);
    for (size_t i = 0; has_guards_ && i < coverage_.if_guarded.size(); ++i)
      try_to_add(coverage_.if_guarded[i][*spelling]);
    for (const Coverage::Calls& calls : {coverage_.exact, stored_calls(source_)}) {
      for (const std::vector<Argument>& call : calls) try_to_add(call);
    }
    return std::nullopt;
  }

  /// A reader takes the first that fits, so those with the fewest symbols come first.
  Json list() const {
    return json_array(cases_, [](const auto& entry) { return entry.second; });
  }

 private:
  std::optional<std::string> try_to_add(const std::vector<Argument>& arguments) {
    if (std::ranges::count(added_, arguments) > 0) return std::nullopt;
    Function function;
    try {
      function = import(source_, arguments, evaluator_, Reading::kNone);
    } catch (const NeedsSpecialization& needs) {
      if (needs.values_of.empty()) return "it has a different graph for each size of its inputs";
      return fmt::format("the value of its input {:?} decides a shape", source_.inputs().at(needs.values_of[0]).name);
    } catch (const NeedsHost&) {
      return "values that it computes decide a shape";
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {  // not only ours: a front end may be written in Python
      check_cancelled();
      return error.what();
    }
    std::vector<Ref> results;
    for (const size_t output : coverage_.outputs) results.push_back(function.body.results.at(output));
    function.body = extract(function.body, results, true);
    if (added_.empty()) has_guards_ = !function.guards.empty();

    const Extent graph = container_.add(write_graph(function, container_));
    cases_.emplace(count_symbols(arguments),
                   json_object({{"shapes", json_array(arguments, json_shape)}, {"graph", json_extent(graph)}}));
    added_.push_back(arguments);
    return std::nullopt;
  }

  const Source& source_;
  const Coverage& coverage_;
  const Evaluator& evaluator_;
  ContainerWriter& container_;
  Coverage::Calls added_;
  std::multimap<int, Json> cases_;
  bool has_guards_ = false;
};

Json json_onnx(const formats::Storage& storage, ContainerWriter& container) {
  const Json model = json_extent(container.add(storage.model()));
  const Json files = json_array(storage.externals(), [&](const auto& file) {
    return json_object({{"location", json_text(file.first)}, {"data", json_extent(container.add(file.second))}});
  });
  return json_object({{"model", model}, {"files", files}});
}

Json json_function(const Bundle::Function& function, const Coverage& coverage, Form form, const Evaluator& evaluator,
                   ContainerWriter& container) {
  const Source& source = *function.source;
  Members members = {{"name", json_text(function.name)}};
  if (!function.nesting.empty()) members.emplace_back("nesting", json_text(function.nesting));

  const formats::Storage* original = onnx::storage_of(source);
  if (original == nullptr || form == Form::kGraphs) {
    Cases cases(source, coverage, evaluator, container);
    const std::optional<std::string> obstacle = cases.write();
    if (!obstacle) {
      const auto json_output = [&](size_t index) { return json_tensor(source.outputs()[index]); };
      members.emplace_back("inputs", json_array(source.inputs(), json_tensor));
      members.emplace_back("outputs", json_array(coverage.outputs, json_output));
      members.emplace_back("cases", cases.list());
      members.emplace_back("source_nodes", json_array(source.node_types(), [](const auto& node) {
                             return json_object({{"name", json_text(node.first)}, {"type", json_text(node.second)}});
                           }));
      return json_object(members);
    }
    require<UnsupportedError>(original != nullptr,
                              "the function {:?} cannot be saved with open sizes: {}. Give it inputs of fixed sizes",
                              function.name, *obstacle);
    log_message(LogLevel::kDebug, fmt::format("the model is saved in ONNX's own form: {}", *obstacle));
  }
  members.emplace_back("onnx", json_onnx(*original, container));
  return json_object(members);
}

}  // namespace

Image write(const Bundle& bundle, std::span<const Coverage> coverages, Form form, const Evaluator& evaluator) {
  ContainerWriter container;
  std::vector<Json> functions;
  for (size_t i = 0; i < coverages.size(); ++i)
    functions.push_back(json_function(bundle.functions.at(i), coverages[i], form, evaluator, container));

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
  if (bundle.saved.outputs) manifest.emplace_back("outputs", json_array(*bundle.saved.outputs, json_text));
  return std::move(container).finish(json_object(manifest));
}

}  // namespace pumice::module_file
