// Runs a model that cannot be one function, as its source's script.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "graph/script.hpp"
#include "model/specialization_cache.hpp"

namespace pumice::model {

/// Safe to use from several threads, whose calls take turns. The source and the compiler must outlive it.
class ScriptRunner final : Host {
 public:
  ScriptRunner(const Source& source, std::span<const size_t> outputs, compile::Compiler& compiler, Precision precision)
      : source_(source), outputs_(outputs), compiler_(compiler), precision_(precision) {}

  /// From now on the script serves every call. Throws UnsupportedError if the source has none.
  void activate();
  bool is_active() const { return is_active_; }

  /// The call has all the source's inputs, state included, and no symbols. The results stay on the device.
  std::vector<Array> run(const execute::Call& call);

  /// Visits the cache of each subgraph, in the order that they were made.
  void for_each_cache(const std::function<void(const SpecializationCache&)>& visit);

 private:
  class CachedSubgraph;
  struct LiteralHash {
    size_t operator()(const Literal& literal) const { return literal.hash(); }
  };

  std::shared_ptr<LazySubgraph> make_subgraph(BuildGraph build) override;
  std::vector<int64_t> shape(const ScriptTensor& tensor) const override;
  Literal read(const ScriptTensor& tensor) const override;

  /// The literal, with elements that a run may read. Those that lie in a model's file are copied the first time.
  const Literal& readable(const Literal& literal) const;
  HostView view_of(const Literal& literal) const;

  const Source& source_;
  std::span<const size_t> outputs_;
  compile::Compiler& compiler_;
  Precision precision_;
  std::atomic<bool> is_active_ = false;

  std::mutex turn_;     // for the rest
  execute::Call call_;  // the one that is under way, whose serial goes on to count the runs of subgraphs
  mutable std::unordered_map<Literal, Literal, LiteralHash> copies_;
  std::vector<std::weak_ptr<CachedSubgraph>> subgraphs_;
  std::shared_ptr<Script> script_;
};

}  // namespace pumice::model
