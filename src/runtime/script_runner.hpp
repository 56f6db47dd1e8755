// Runs a model that cannot be one graph, as its source's script.
#pragma once

#include <mutex>

#include "graph/source.hpp"
#include "runtime/compiled_piece.hpp"

namespace pumice::runtime {

/// Safe to use from several threads, whose calls take turns. The source and the compiler must outlive it.
class ScriptRunner final : Host {
 public:
  ScriptRunner(const Source& source, std::span<const size_t> outputs, Compiler& compiler, Precision precision);

  /// False if the source offers no script, so that nothing can be run.
  bool is_ready() const { return script_ != nullptr; }

  /// The call has all the source's inputs, state included, and no symbols. The results stay on the device.
  std::vector<Array> run(const Call& call);

  /// Adds the pieces' compilations and recordings.
  void count(ModelStats& stats);
  /// Visits what each piece ran last, in the order that the pieces were made.
  void for_each_latest(const std::function<void(const std::string& graph, const Executable&)>& visit);

 private:
  std::shared_ptr<Piece> make_piece(Piece::Recipe recipe) override;
  std::vector<int64_t> shape(const Held& tensor) const override { return sizes_of(tensor); }
  Literal read(const Held& tensor) const override;

  PieceSetting setting_;
  std::mutex turn_;
  std::vector<std::weak_ptr<CompiledPiece>> pieces_;
  std::shared_ptr<Script> script_;
};

}  // namespace pumice::runtime
