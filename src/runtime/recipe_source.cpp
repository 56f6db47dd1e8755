// A recipe as a source of modules.
#include "base/check.hpp"
#include "formats/recipe/recipe.hpp"
#include "formats/recipe/tables.hpp"

namespace pumice::recipe {
namespace {

class RecipeSource final : public Source {
 public:
  explicit RecipeSource(Recipe recipe) : recipe_(std::move(recipe)) {}

  const std::vector<TensorInfo>& inputs() const override { return recipe_.inputs; }
  const std::vector<TensorInfo>& outputs() const override { return recipe_.outputs; }

  Module import(std::span<const Argument> arguments, const Evaluator& evaluator) const override {
    Module module;
    Function& function = module.functions.emplace_back();
    function.name = "main";
    Builder builder(evaluator, function.guards);
    Draft draft(builder);
    Tables& tables = draft.tables();

    std::vector<ValueId> parameters;
    for (size_t i = 0; i < arguments.size(); ++i) {
      function.parameters.push_back({inputs().at(i).name, {}});
      builder.set_node_name(inputs()[i].name);
      tables.values.push_back(builder.parameter(arguments[i].type));
      parameters.push_back({i});
    }
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (const std::optional<Literal>& known = arguments[i].value) tables.values[i] = builder.constant(*known);
    }

    std::vector<Value> results;
    try {
      for (const ValueId result : recipe_.build(draft, parameters)) results.push_back(tables.values.at(result.index));
    } catch (const std::exception&) {
      if (tables.needs) throw *tables.needs;  // NOLINT(bugprone-exception-copy-constructor-throws)
      if (tables.refusal) throw *tables.refusal;
      throw;
    }
    ensure(results.size() == outputs().size(), "a recipe gives other outputs than it declares");
    for (const TensorInfo& output : outputs()) function.results.push_back({output.name, {}});
    function.body = std::move(builder).finish(results);
    return module;
  }

 private:
  Recipe recipe_;
};

}  // namespace

std::shared_ptr<const Source> open(Recipe recipe) { return std::make_shared<RecipeSource>(std::move(recipe)); }

}  // namespace pumice::recipe
