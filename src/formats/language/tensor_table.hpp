// The tensors of a checkpoint by name, as they lie in its files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/storage.hpp"
#include "graph/block_types.hpp"

namespace pumice::language {

struct StoredTensor {
  std::string type;                   ///< As the file's format names it.
  std::optional<DType> floats = {};   ///< Set for f32, f16 and bf16.
  const BlockType* blocks = nullptr;  ///< Set for the block types that are supported.
  std::vector<int64_t> shape = {};    ///< Row-major.
  formats::SharedBytes data = {};

  /// These places along the first axis.
  StoredTensor part(int64_t first, int64_t count) const;
};

/// Throws ModelError if the shape has more elements than any file could hold.
int64_t count_elements(const std::string& name, const std::vector<int64_t>& shape);

/// Tensors are taken out as they are used, so that any which the model does not use can be told.
class TensorTable {
 public:
  /// Throws ModelError if the name is taken.
  void add(std::string name, StoredTensor tensor);
  bool has(const std::string& name) const { return tensors_.contains(name); }
  size_t size() const { return tensors_.size(); }
  const std::map<std::string, StoredTensor>& rest() const { return tensors_; }

  /// Throws ModelError if there is none.
  const StoredTensor& at(const std::string& name) const;
  /// Throws ModelError if there is none of this shape, and UnsupportedError if it holds neither floats nor blocks.
  StoredTensor take(const std::string& name, const std::vector<int64_t>& shape);
  /// Drops those whose names hold `part`.
  void ignore(std::string_view part);

 private:
  std::map<std::string, StoredTensor> tensors_;
};

/// Where a tensor lies in the data of its file.
struct ByteRange {
  uint64_t start = 0;
  uint64_t size = 0;
  std::string_view name;
};

/// Throws ModelError unless the ranges follow each other from 0 to `total`, each at the next multiple of `alignment`.
/// A wrong offset, size or count would otherwise give other weights without a sign.
void require_tiling(std::vector<ByteRange> ranges, uint64_t total, uint64_t alignment);

}  // namespace pumice::language
