// Turning inputs into weights.
#include "graph/fixed_inputs.hpp"

#include <algorithm>
#include <utility>

#include "graph/script.hpp"

namespace pumice {
namespace {

using Fixed = std::map<int, Literal>;  // by position among the source's inputs

class ScriptWithFixedInputs final : public Script {
 public:
  ScriptWithFixedInputs(std::shared_ptr<Script> script, const Fixed& fixed)
      : script_(std::move(script)), fixed_(fixed) {}

  std::vector<ScriptTensor> run(std::vector<ScriptTensor> inputs) override {
    for (const auto& [position, value] : fixed_) inputs.emplace(inputs.begin() + position, value);
    return script_->run(std::move(inputs));
  }

 private:
  std::shared_ptr<Script> script_;
  const Fixed& fixed_;
};

class FixedInputs final : public Source {
 public:
  FixedInputs(std::shared_ptr<const Source> source, const std::map<std::string, Literal>& values)
      : source_(std::move(source)) {
    for (int position = 0; const TensorInfo& input : source_->inputs()) {
      if (const auto value = values.find(input.name); value != values.end()) {
        fixed_.emplace(position, value->second);
      } else {
        inputs_.push_back(input);
      }
      ++position;
    }
  }

  const Source& whole(std::map<std::string, Literal>& values) const {
    for (const auto& [position, value] : fixed_) values.emplace(source_->inputs()[position].name, value);
    return without_fixed_inputs(*source_, values);
  }

  const std::vector<TensorInfo>& inputs() const override { return inputs_; }
  const std::vector<TensorInfo>& outputs() const override { return source_->outputs(); }
  SizePolicy size_policy() const override { return source_->size_policy(); }
  std::map<std::string, std::string> node_types() const override { return source_->node_types(); }

  std::vector<Literal> constants() const override {
    std::vector<Literal> constants = source_->constants();
    for (const auto& [position, value] : fixed_) constants.push_back(value);
    return constants;
  }

  std::vector<Value> build(Builder& builder, const std::vector<Value>& inputs) const override {
    std::vector<Value> all = inputs;
    for (const auto& [position, value] : fixed_) {
      builder.set_node_name(source_->inputs()[position].name);
      all.insert(all.begin() + position, builder.constant(value));
    }
    return source_->build(builder, all);
  }

  std::vector<std::vector<Argument>> cases() const override {
    std::vector<std::vector<Argument>> cases = source_->cases();
    for (std::vector<Argument>& arguments : cases) {
      for (int removed = 0; const auto& [position, value] : fixed_)
        arguments.erase(arguments.begin() + position - removed++);
    }
    return cases;
  }

  bool has_script() const override { return source_->has_script(); }
  std::shared_ptr<Script> script(Host& host, std::span<const size_t> outputs) const override {
    return std::make_shared<ScriptWithFixedInputs>(source_->script(host, outputs), fixed_);
  }

 private:
  std::shared_ptr<const Source> source_;
  Fixed fixed_;
  std::vector<TensorInfo> inputs_;
};

}  // namespace

std::shared_ptr<const Source> with_fixed_inputs(std::shared_ptr<const Source> source,
                                                const std::map<std::string, Literal>& values) {
  const auto is_fixed = [&](const TensorInfo& input) { return values.contains(input.name); };
  if (std::ranges::none_of(source->inputs(), is_fixed)) return source;
  return std::make_shared<FixedInputs>(std::move(source), values);
}

const Source& without_fixed_inputs(const Source& source, std::map<std::string, Literal>& values) {
  const auto* fixed = dynamic_cast<const FixedInputs*>(&source);
  return fixed ? fixed->whole(values) : source;
}

}  // namespace pumice
