// Models whose sizes or course hang on what they compute. The host runs such a model as a series of pieces, each a
// graph of its own that is compiled when the sizes of its inputs are known.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "graph/builder.hpp"
#include "pumice/array.hpp"

namespace pumice {

/// A tensor between two pieces: known to the host, or on the device.
using Held = std::variant<Literal, Array>;

class Piece {
 public:
  /// Builds the graph for some inputs. It is called again whenever they differ in a way that matters. It may throw
  /// NeedsSpecialization, which the piece answers; all else passes through `run`.
  using Recipe = std::function<std::vector<Value>(Builder&, const std::vector<Value>& inputs)>;

  virtual ~Piece() = default;
  /// Does not wait for the device, unless it needs the value of an input.
  virtual std::vector<Held> run(std::span<const Held> inputs) = 0;
};

/// What the runtime does for a script. It outlives the script and its pieces.
class Host {
 public:
  virtual ~Host() = default;
  virtual std::shared_ptr<Piece> make_piece(Piece::Recipe recipe) = 0;
  virtual std::vector<int64_t> shape(const Held& tensor) const = 0;
  /// Waits for the elements.
  virtual Literal read(const Held& tensor) const = 0;
};

/// For one thread at a time.
class Script {
 public:
  virtual ~Script() = default;
  virtual std::vector<Held> run(std::vector<Held> inputs) = 0;
};

}  // namespace pumice
