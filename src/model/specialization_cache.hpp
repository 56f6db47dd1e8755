// The one answer to "which compilation serves this call?", for every front end and for the subgraphs of scripts.
//
// A call goes to the latest compilation whose arguments and guards it meets. If there is none, it gets one that is as
// general as the Generalizer thinks it can be, and failing that, one for its exact sizes. So a call has either its
// right answer or an error with real numbers in it. All compilations share weights and kernels through their Compiler.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "base/lru_list.hpp"
#include "compile/pipeline.hpp"
#include "model/interface.hpp"
#include "model/specialization.hpp"

namespace pumice::model {

/// Safe to use from several threads. The source, the interface and the compiler must outlive it.
class SpecializationCache {
 public:
  struct Binding {
    std::shared_ptr<const Specialization> compiled;
    std::vector<int64_t> symbols;
  };

  /// With no interface, the source is a subgraph of a script: it declares nothing, reads no sizes itself, and gives
  /// constant results to the host.
  SpecializationCache(const Source& source, const Interface* interface, compile::Compiler& compiler,
                      Precision precision);

  /// Compiles what the declared inputs allow, before any call. Throws NeedsHost as `find_or_compile` does.
  std::vector<std::shared_ptr<const Specialization>> compile_ahead();

  /// `read` gives the value of an input, which then stays in `inputs`. Throws ModelError if the inputs do not fit, and
  /// NeedsHost if the source has a script that must serve instead.
  Binding find_or_compile(std::span<CallInput> inputs, const std::function<Literal(size_t input)>& read);

  /// Whether its graphs guess at the sizes that data decides, and so may refuse a call that the model can serve.
  bool guesses_at_data() const { return guessing_ == Guessing::kAll; }
  /// Drops the graphs that do.
  void stop_guessing_at_data();

  /// The function for these arguments, with the results that the interface asks for.
  Function import_for(std::span<const Argument> arguments, Reading reading) const;

  /// The compilations that are kept, the latest to be used first.
  std::vector<std::shared_ptr<const Specialization>> kept() const;
  /// Adds its compilations and recordings.
  void count(ModelStats& stats) const;
  void clear();

 private:
  std::optional<Binding> find(std::span<CallInput> inputs, const std::function<Literal(size_t)>& read);
  /// Gives null if the importer needs to know more, and takes note of what.
  std::shared_ptr<const Specialization> try_to_compile(std::vector<Argument> arguments);
  void escalate_if_thrashing();
  std::vector<int64_t> limits_of(std::span<const Argument> arguments) const;

  const Source& source_;
  const Interface* interface_;
  compile::Compiler& compiler_;
  Precision precision_;

  std::mutex compile_mutex_;  // for these two
  Generalizer generalizer_;
  Reading reading_;
  std::atomic<Guessing> guessing_ = Guessing::kAll;  // which changes only under that mutex

  mutable std::mutex mutex_;  // for the rest
  LruList<std::shared_ptr<const Specialization>> specializations_;
  std::vector<int> values_needed_;
  uint64_t compilations_ = 0;
};

}  // namespace pumice::model
