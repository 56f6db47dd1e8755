// Cutting outputs down to their last position.
#include "graph/last_positions.hpp"

#include "base/check.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/script.hpp"

namespace pumice {
namespace {

Value last_position(Value x) {
  require<ModelError>(x.rank() >= 2 && x.builder().assume_at_most(1, x.size(1)), "{} has no last position", x.type());
  return take(x, 1, x.size(1) - 1);
}

class ScriptWithLastPositions final : public Script {
 public:
  ScriptWithLastPositions(std::shared_ptr<Script> script, Host& host, std::vector<size_t> results)
      : script_(std::move(script)),
        cut_(
            host.make_subgraph([](Builder&, const std::vector<Value>& x) { return std::vector{last_position(x[0])}; })),
        results_(std::move(results)) {}

  std::vector<ScriptTensor> run(std::vector<ScriptTensor> inputs) override {
    std::vector<ScriptTensor> results = script_->run(std::move(inputs));
    for (const size_t index : results_) results[index] = cut_->run({&results[index], 1})[0];
    return results;
  }

 private:
  std::shared_ptr<Script> script_;
  std::shared_ptr<LazySubgraph> cut_;
  std::vector<size_t> results_;
};

class LastPositions final : public Source {
 public:
  LastPositions(std::shared_ptr<const Source> source, std::set<size_t> cut)
      : source_(std::move(source)), cut_(std::move(cut)), outputs_(source_->outputs()) {
    for (const size_t index : cut_) {
      TensorInfo& output = outputs_[index];
      if (!output.shape) continue;
      require<InputError>(output.shape->size() >= 2, "the output {:?} has fewer than two axes, and so no last position",
                          output.name);
      output.shape->erase(output.shape->begin() + 1);
    }
  }

  const std::vector<TensorInfo>& inputs() const override { return source_->inputs(); }
  const std::vector<TensorInfo>& outputs() const override { return outputs_; }
  SizePolicy size_policy() const override { return source_->size_policy(); }
  std::map<std::string, std::string> node_types() const override { return source_->node_types(); }
  std::vector<Literal> constants() const override { return source_->constants(); }
  std::vector<std::vector<Argument>> cases() const override { return source_->cases(); }

  std::vector<Value> build(Builder& builder, const std::vector<Value>& inputs) const override {
    std::vector<Value> results = source_->build(builder, inputs);
    for (const size_t index : cut_) results[index] = last_position(results[index]);
    return results;
  }

  bool has_script() const override { return source_->has_script(); }
  std::shared_ptr<Script> script(Host& host, std::span<const size_t> outputs) const override {
    std::vector<size_t> results;
    for (size_t index = 0; index < outputs.size(); ++index) {
      if (cut_.contains(outputs[index])) results.push_back(index);
    }
    return std::make_shared<ScriptWithLastPositions>(source_->script(host, outputs), host, std::move(results));
  }

 private:
  std::shared_ptr<const Source> source_;
  std::set<size_t> cut_;
  std::vector<TensorInfo> outputs_;
};

}  // namespace

std::shared_ptr<const Source> with_last_positions(std::shared_ptr<const Source> source, std::set<size_t> outputs) {
  return outputs.empty() ? source : std::make_shared<LastPositions>(std::move(source), std::move(outputs));
}

}  // namespace pumice
