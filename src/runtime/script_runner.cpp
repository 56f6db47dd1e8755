// Runs a model that cannot be one graph, as its source's script.
#include "runtime/script_runner.hpp"

#include "base/activity.hpp"
#include "base/check.hpp"

namespace pumice::runtime {

ScriptRunner::ScriptRunner(const Source& source, std::span<const size_t> outputs, Compiler& compiler,
                           Precision precision)
    : setting_{compiler, precision}, script_(source.script(*this, outputs)) {}

std::shared_ptr<Piece> ScriptRunner::make_piece(Piece::Recipe recipe) {
  auto piece = std::make_shared<CompiledPiece>(setting_, std::move(recipe));
  std::erase_if(pieces_, [](const auto& known) { return known.expired(); });
  pieces_.push_back(piece);
  return piece;
}

Literal ScriptRunner::read(const Held& tensor) const {
  check_cancelled();  // a loop may run no piece
  return setting_.readable(elements_of(tensor));
}

std::vector<Array> ScriptRunner::run(const Call& call) {
  const Device& device = setting_.compiler.device();
  std::vector<Held> inputs;
  for (const auto* input : call.inputs)
    inputs.emplace_back(std::visit([&](const auto& given) { return asarray(given, device); }, *input));
  const std::scoped_lock lock(turn_);
  const uint64_t runs = std::exchange(setting_.call, call).serial;
  setting_.call.serial = std::max(runs, call.serial);
  std::vector<Array> results;
  try {
    for (const Held& result : script_->run(std::move(inputs))) {
      const auto* literal = std::get_if<Literal>(&result);
      results.push_back(literal ? asarray(setting_.view_of(*literal), device) : std::get<Array>(result));
    }
  } catch (const SourceChanged&) {
    throw;
  } catch (const ModelError& error) {
    fail<InputError>("the inputs do not fit the model: {}", error.what());
  }
  return results;
}

void ScriptRunner::count(ModelStats& stats) {
  const std::scoped_lock lock(turn_);
  for (const auto& known : pieces_) {
    if (const auto piece = known.lock()) piece->count(stats);
  }
}

void ScriptRunner::for_each_latest(const std::function<void(const std::string&, const Executable&)>& visit) {
  const std::scoped_lock lock(turn_);
  for (const auto& known : pieces_) {
    const auto piece = known.lock();
    if (!piece) continue;
    if (const auto [graph, executable] = piece->latest(); executable) visit(graph, *executable);
  }
}

}  // namespace pumice::runtime
