// The StableHLO front end: reads a module, checks that all of it can be lowered, and lowers it on demand.
#include "formats/stablehlo/import.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/rewrites.hpp"
#include "formats/tensors/bytes.hpp"

namespace pumice::stablehlo {
namespace {

constexpr std::string_view kBytecodeMark = "ML\xEFR";

std::string_view text_of(std::span<const std::byte> bytes) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::string_view text = formats::as_text(bytes);
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

bool is_utf16(std::string_view text) { return text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"); }

// What a module's functions call, and the first place of each operator that cannot be lowered.
struct Survey {
  explicit Survey(const ModuleDef& module) {
    for (const FunctionDef& function : module.functions) {
      if (function.body) visit(*function.body);
    }
  }

  void visit(const Region& region) {
    for (const Operation& operation : region.operations) {
      const std::string name = operator_name(operation);
      if (!find_operator(name))
        unsupported.try_emplace(name.starts_with('@') ? "the custom call " + name : name, operation.position);
      if (const Attribute* callees = operation.attributes.find("called_computations")) {
        for (const Attribute& callee : callees->items) helpers.insert(callee.word);
      }
      for (const Region& inner : operation.regions) visit(inner);
    }
  }

  std::map<std::string, Position> unsupported;
  std::set<std::string> helpers;  // functions that custom calls name, which JAX leaves public
};

// The names in the text are used if every value has one, and no two are the same.
std::vector<TensorInfo> describe(const FunctionDef& function, std::span<const ValueNumber> numbers,
                                 const std::vector<std::string>& names, std::string_view stem) {
  const std::set<std::string> distinct(names.begin(), names.end());
  const bool are_named = distinct.size() == numbers.size() && !distinct.contains("");
  std::vector<TensorInfo> tensors;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const Type& type = function.types[numbers[i]];
    const std::string name = are_named ? names[i] : fmt::format("{}{}", stem, i);
    require<UnsupportedError>(type.kind == Type::Kind::kTensor,
                              "{}: {:?} of the function {:?} is {}, but a model takes and gives only real tensors",
                              function.position, name, function.name, type);
    std::vector<Dimension> shape;
    for (const int64_t size : type.shape) shape.push_back(size == Type::kUnknownSize ? Dimension() : size);
    tensors.push_back({name, type.dtype, std::move(shape)});
  }
  return tensors;
}

// A function that returns a tuple gives its items.
void spread_result(FunctionDef& function) {
  Region& body = *function.body;
  if (body.results.size() != 1 || function.types[body.results[0]].kind != Type::Kind::kTuple) return;
  const ValueNumber tuple = std::exchange(body.results, {})[0];
  for (const Type& item : std::vector(function.types[tuple].items)) {
    body.results.push_back(static_cast<ValueNumber>(function.types.size()));
    function.types.push_back(item);
  }
  body.operations.push_back(
      {.name = "stablehlo.copy", .position = function.position, .operands = {tuple}, .results = body.results});
}

// A custom call cannot have a region, so a dynamic window names a function instead. This gives it a region that calls
// the function, as a plain window would have.
void attach_reducers(const ModuleDef& module, std::vector<Type>& types, Region& region) {
  for (Operation& operation : region.operations) {
    for (Region& inner : operation.regions) attach_reducers(module, types, inner);
    const Attribute* callees = operation.attributes.find("called_computations");
    if (!callees || callees->items.empty() || operator_name(operation) != "@stablehlo.dynamic_reduce_window") continue;
    const auto found = module.function_by_name.find(callees->items[0].word);
    const FunctionDef* callee = found == module.function_by_name.end() ? nullptr : &module.functions[found->second];
    if (!callee || !callee->body) fail<ModelError>("{}: the window's function is not defined", operation.position);

    const auto values_like = [&](const std::vector<ValueNumber>& originals) {
      std::vector<ValueNumber> numbers;
      for (const ValueNumber original : originals) {
        numbers.push_back(static_cast<ValueNumber>(types.size()));
        types.push_back(Type(callee->types[original]));
      }
      return numbers;
    };
    Operation call{.name = "func.call", .position = operation.position};
    call.operands = values_like(callee->body->arguments);
    call.results = values_like(callee->body->results);
    call.attributes.items.push_back({.kind = Attribute::Kind::kWord, .key = "callee", .word = callee->name});
    operation.regions = {Region{.arguments = call.operands, .operations = {call}, .results = call.results}};
  }
}

void add_constants(const Region& region, std::vector<Literal>& constants) {
  for (const Operation& operation : region.operations) {
    const Attribute* value = operation.attributes.find("value");
    if (value != nullptr && value->elements) constants.push_back(*value->elements);
    for (const Region& inner : operation.regions) add_constants(inner, constants);
  }
}

class FunctionSource final : public Source {
 public:
  FunctionSource(std::shared_ptr<const ModuleDef> module, const FunctionDef& function, const Region& body)
      : module_(std::move(module)),
        function_(function),
        inputs_(describe(function, body.arguments, function.argument_names, "arg")),
        outputs_(describe(function, body.results, function.result_names, "result")) {}

  const std::vector<TensorInfo>& inputs() const override { return inputs_; }
  const std::vector<TensorInfo>& outputs() const override { return outputs_; }

  std::vector<Literal> constants() const override {
    std::vector<Literal> constants;
    for (const auto& [name, bytes] : module_->resources) constants.push_back(bytes);
    for (const FunctionDef& function : module_->functions) {
      if (function.body) add_constants(*function.body, constants);
    }
    return constants;
  }

  Values build(Builder& builder, const Values& inputs) const override {
    try {
      Progress progress{*module_};
      return Scope::call(progress, builder, function_, inputs);
    } catch (const NeedsHost&) {
      // A region cannot tell data from what was computed of symbols. With exact sizes, the latter are constants.
      for (const Value input : inputs) std::ranges::for_each(input.shape(), Builder::require_static);
      throw;
    }
  }

 private:
  std::shared_ptr<const ModuleDef> module_;
  const FunctionDef& function_;
  std::vector<TensorInfo> inputs_;
  std::vector<TensorInfo> outputs_;
};

}  // namespace

// An ONNX file starts with a field's tag, and those of its fields are none of these characters.
bool is_mlir(std::span<const std::byte> bytes) {
  std::string_view text = text_of(bytes);
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  const auto starts_with = [&](std::string_view start) { return text.starts_with(start); };
  return is_utf16(text) || starts_with(kBytecodeMark) ||
         std::ranges::any_of(std::array{"module", "builtin.module", "func.", "\"builtin.", "\"func.", "//", "#"},
                             starts_with);
}

bool is_bytecode(std::span<const std::byte> bytes) { return text_of(bytes).starts_with(kBytecodeMark); }

std::shared_ptr<ModuleDef> read_module(std::span<const std::byte> bytes) {
  const std::string_view text = text_of(bytes);
  require<ModelError>(!is_bytecode(bytes),
                      "this is MLIR bytecode, but Pumice reads text. JAX gives that from lowered.as_text() or "
                      "exported.mlir_module(), and `stablehlo-translate --deserialize` converts a portable artifact");
  require<ModelError>(!is_utf16(text), "the text is in UTF-16, but must be saved as UTF-8");
  auto module = std::make_shared<ModuleDef>(parse(text));
  const Survey survey(*module);
  std::vector<std::string> lacking;
  for (const auto& [name, position] : survey.unsupported) lacking.push_back(fmt::format("{} ({})", name, position));
  require<UnsupportedError>(lacking.empty(), "the model has unsupported operators: {}", fmt::join(lacking, ", "));

  for (FunctionDef& function : module->functions) {
    if (survey.helpers.contains(function.name)) function.is_public = false;
    if (function.body) attach_reducers(*module, function.types, *function.body);
    restore_chlo(function);
    widen_small_types(function);
  }
  return module;
}

Bundle open(std::span<const std::byte> bytes) {
  const std::shared_ptr<ModuleDef> module = read_module(bytes);
  Bundle bundle;
  for (FunctionDef& function : module->functions) {
    if (!function.is_public || !function.body) continue;
    spread_result(function);
    bundle.functions.insert(function.name == "main" ? bundle.functions.begin() : bundle.functions.end(),
                            {function.name, std::make_shared<FunctionSource>(module, function, *function.body)});
  }
  require<ModelError>(!bundle.functions.empty(), "the module has no public function");
  return bundle;
}

}  // namespace pumice::stablehlo
