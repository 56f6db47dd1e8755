// Pumice as a PJRT plugin, which makes it a device of JAX's.
#pragma once

#include <array>
#include <functional>

#include "formats/stablehlo/syntax.hpp"
#include "pjrt/api.hpp"
#include "pumice/export.hpp"

namespace pumice::pjrt {

/// What the framework does for the plugin. Each may be called from any thread, and may be missing.
struct Framework {
  /// Programs arrive as MLIR bytecode, which only MLIR can read. The framework has that, and gives their text.
  std::function<std::vector<std::byte>(std::span<const std::byte> bytecode)> to_text;
  std::array<int64_t, 3> stablehlo_version = {};  ///< The newest that `to_text` reads.
  stablehlo::CallHost call_host;
  std::function<void()> after_compiling;  ///< A chance to show the warnings that were logged.
  std::function<bool()> is_interrupted;   ///< Asked now and then during a long call, on the thread that has made it.
};

/// The plugin's functions. The framework of the first call serves for the life of the process.
///
/// A client takes the option "uri", and without it opens the default device.
PUMICE_API const api::Table& connect(Framework framework);

/// Waits for all events that have been made so far, and for their listeners. Call it before an exit or a fork.
PUMICE_API void wait_for_events();

/// The one that `connect` was given.
const Framework& framework();

}  // namespace pumice::pjrt
