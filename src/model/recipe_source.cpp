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

  std::vector<Value> build(Builder& builder, const std::vector<Value>& inputs) const override {
    Draft draft(builder);
    Tables& tables = draft.tables();
    tables.values = inputs;
    std::vector<ValueId> parameters;
    for (size_t i = 0; i < inputs.size(); ++i) parameters.push_back({i});

    std::vector<Value> results;
    try {
      for (const ValueId result : recipe_.build(draft, parameters)) results.push_back(tables.values.at(result.index));
    } catch (const std::exception&) {
      if (tables.needs) throw *tables.needs;  // NOLINT(bugprone-exception-copy-constructor-throws)
      if (tables.refusal) throw *tables.refusal;
      throw;
    }
    ensure(results.size() == outputs().size(), "a recipe gives other outputs than it declares");
    return results;
  }

 private:
  Recipe recipe_;
};

}  // namespace

std::shared_ptr<const Source> open(Recipe recipe) { return std::make_shared<RecipeSource>(std::move(recipe)); }

}  // namespace pumice::recipe
