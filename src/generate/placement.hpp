// Fits a model and its cache into memory: which layers run where, how long a stream may be, and how large a step.
#pragma once

#include <vector>

#include "formats/language/decoder.hpp"
#include "pumice/generate.hpp"

namespace pumice::generate {

using language::Decoder;

/// The layers that one device runs. The first stage also embeds the tokens, and the last gives the logits.
struct Stage {
  Device device;
  int first_layer = 0;
  int end_layer = 0;
};

/// The sizes that the scheduler and the engine agree on.
struct Limits {
  int64_t context = 0;
  int64_t pages = 0;
  int64_t streams = 0;
  int64_t chunk = 0;  ///< The most tokens of a chunk.

  bool pads_batches = false;     ///< Kernels are compiled for a number of rows, and so there are only a few numbers.
  bool has_cheap_rows = false;   ///< A few dozen rows take hardly longer than reading the weights does.
  bool has_lazy_memory = false;  ///< A page costs no memory until it is used.

  int64_t padded_rows(int64_t rows) const;
  /// The rows of a step in which a prompt joins this many streams. It takes at most about twice their usual time.
  int64_t rows_with_prompt(int64_t decoding) const;
  int64_t max_rows() const;
  /// The width of a page table that serves any stream.
  int64_t table_width() const;
};

struct Placement {
  std::vector<Stage> stages;
  Limits limits;
};

/// Throws InputError for options that cannot be met.
Placement place(const Decoder& decoder, const Device& device, const GeneratorOptions& options);

}  // namespace pumice::generate
