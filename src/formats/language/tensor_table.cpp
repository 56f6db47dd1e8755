// The tensors of a checkpoint by name, as they lie in its files.
#include "formats/language/tensor_table.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "base/integers.hpp"
#include "graph/size.hpp"

namespace pumice::language {

StoredTensor StoredTensor::part(int64_t first, int64_t count) const {
  const size_t stride = data.bytes.size() / shape[0];
  StoredTensor part = *this;
  part.shape[0] = count;
  part.data.bytes = data.bytes.subspan(first * stride, count * stride);
  return part;
}

int64_t count_elements(const std::string& name, const std::vector<int64_t>& shape) {
  constexpr int64_t kMost = int64_t{1} << 48;
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMost / std::max<int64_t>(count, 1))
      fail<ModelError>("the tensor {:.200?} has the impossible shape {}", name, to_string(shape));
    count *= size;
  }
  return count;
}

void TensorTable::add(std::string name, StoredTensor tensor) {
  require<ModelError>(!has(name), "there are two tensors named {:.200?}", name);
  tensors_.emplace(std::move(name), std::move(tensor));
}

const StoredTensor& TensorTable::at(const std::string& name) const {
  require<ModelError>(has(name), "the tensor {:?} is missing", name);
  return tensors_.at(name);
}

StoredTensor TensorTable::take(const std::string& name, const std::vector<int64_t>& shape) {
  StoredTensor tensor = at(name);
  require<UnsupportedError>(tensor.floats || tensor.blocks, "the tensor {:?} has the type {}, which is not supported",
                            name, tensor.type);
  if (tensor.shape != shape) {
    fail<ModelError>("the tensor {:?} is {}, but the model's settings make it {}", name, to_string(tensor.shape),
                     to_string(shape));
  }
  require<UnsupportedError>(count_elements(name, shape) <= kMaxElements, "the tensor {:?} has more than {} elements",
                            name, kMaxElements);
  tensors_.erase(name);
  return tensor;
}

void TensorTable::ignore(std::string_view part) {
  std::erase_if(tensors_, [&](const auto& entry) { return entry.first.find(part) != std::string::npos; });
}

void require_tiling(std::vector<ByteRange> ranges, uint64_t total, uint64_t alignment) {
  std::ranges::sort(ranges, {}, [](const ByteRange& range) { return std::pair(range.start, range.size); });
  uint64_t next = 0;
  for (const auto& [start, size, name] : ranges) {
    require<ModelError>(
        start <= total && size <= total - start,
        "it is cut short or damaged: the tensor {:.200?} takes {} bytes from {}, but the data ends at {}", name, size,
        start, total);
    require<ModelError>(start == next, "the tensor {:.200?} starts at byte {} of the data, where {} is due", name,
                        start, next);
    next = round_up(start + size, alignment);
  }
  require<ModelError>(next >= total, "its last {} bytes belong to no tensor", total - next);
}

}  // namespace pumice::language
