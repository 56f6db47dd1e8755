// A compiled graph, and the recordings that calls of it have needed.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include "base/lru_list.hpp"
#include "compile/compiled_graph.hpp"
#include "execute/recording.hpp"

namespace pumice::execute {

/// Safe to run from several threads.
class Executable {
 public:
  explicit Executable(std::shared_ptr<compile::CompiledGraph> graph);
  ~Executable();
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;

  compile::CompiledGraph& graph() const { return *graph_; }
  const plan::Plan& plan() const { return graph_->plan; }

  /// Builds and records ahead of a first call with these sizes, for good. If sizes are open, it also has the pool make
  /// the working memory for them.
  void prepare(std::span<const int64_t> symbols);
  std::vector<Array> run(const Call& call);

  uint64_t recordings_made() const { return recordings_made_; }
  /// Adds the figures of the latest call.
  void describe(ModelStats& stats) const;
  /// A line for each launch of the latest call.
  std::string list_launches() const;

 private:
  struct Kept {
    std::shared_ptr<const Recording> recording;
    bool is_prepared = false;
  };
  struct CallInFlight {
    std::shared_ptr<hal::Fence> fence;
    std::weak_ptr<Completion> completion;
  };

  std::vector<size_t> find_donated(const Call& call) const;
  std::shared_ptr<const Recording> recording_for(std::span<const int64_t> symbols, std::vector<size_t> donated,
                                                 bool is_prepared);
  std::shared_ptr<const Recording> latest() const;
  void wait_for_turn();
  void note_in_flight(CallInFlight call);

  std::shared_ptr<compile::CompiledGraph> graph_;
  Device device_;
  Device host_;
  std::shared_ptr<const void> pool_client_;

  mutable std::mutex mutex_;
  LruList<Kept> recordings_;
  /// The older first. Two calls in flight keep a device busy, so a third waits its turn rather than take more memory.
  std::array<CallInFlight, 2> in_flight_;
  std::atomic<uint64_t> recordings_made_ = 0;
  std::atomic<uint64_t> working_bytes_ = 0;
};

}  // namespace pumice::execute
