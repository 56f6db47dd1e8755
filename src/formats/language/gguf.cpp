// The GGUF container.
//
//   "GGUF", version, the counts of tensors and of keys | keys and values | each tensor's name, shape, type and offset
//   | padding | data
#include "formats/language/gguf.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>

#include "base/files.hpp"
#include "base/integers.hpp"
#include "formats/language/reading.hpp"
#include "formats/language/settings.hpp"
#include "formats/tensors/bytes.hpp"

namespace pumice::language {
namespace {

using nlohmann::json;

// These bound the time and the memory that a damaged header takes. The largest vocabularies need a quarter of each.
constexpr uint64_t kMaxValues = uint64_t{1} << 22;
constexpr uint64_t kMaxTextBytes = uint64_t{1} << 27;
constexpr uint64_t kMaxEntries = uint64_t{1} << 17;
constexpr int kMaxNesting = 8;
constexpr uint32_t kMaxAxes = 4;

enum class ValueType : uint8_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };

// By number. Those with no name were withdrawn.
constexpr auto kTensorTypes = std::to_array<std::string_view>(
    {"F32",   "F16",    "Q4_0",  "Q4_1", "",     "",        "Q5_0",   "Q5_1",    "Q8_0",  "Q8_1",   "Q2_K",
     "Q3_K",  "Q4_K",   "Q5_K",  "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S",
     "IQ2_S", "IQ4_XS", "I8",    "I16",  "I32",  "I64",     "F64",    "IQ1_M",   "BF16",  "",       "",
     "",      "TQ1_0",  "TQ2_0", "",     "",     "",        "MXFP4",  "NVFP4",   "Q1_0"});
constexpr uint32_t kMaxTensorType = 1023;  // later versions and forks have more than the table

StoredTensor tensor_of_type(uint32_t number) {
  require<ModelError>(number <= kMaxTensorType, "a tensor has the impossible type {}", number);
  if (number >= kTensorTypes.size() || kTensorTypes.at(number).empty()) return {std::to_string(number)};
  std::string name(kTensorTypes.at(number));
  StoredTensor tensor{name, float_type_named(name)};
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  tensor.blocks = find_block_type(name);
  return tensor;
}

// Nothing for a type that is not supported.
std::optional<uint64_t> stored_bytes(const std::string& name, const StoredTensor& tensor) {
  const int64_t elements = count_elements(name, tensor.shape);
  if (tensor.floats) return elements * size_of(*tensor.floats);
  if (!tensor.blocks) return std::nullopt;
  require<ModelError>(!tensor.shape.empty() && tensor.shape.back() % tensor.blocks->elements == 0,
                      "the rows of the tensor {:.200?} are not whole blocks of {}", name, tensor.type);
  return elements / tensor.blocks->elements * tensor.blocks->bytes;
}

class GgufReader {
 public:
  /// Reads up to the end of the metadata.
  explicit GgufReader(formats::SharedBytes file) : file_(std::move(file)), reader_(file_.bytes) {
    require<ModelError>(is_gguf(file_.bytes), "it does not start with \"GGUF\"");
    reader_.read<uint32_t>();
    const auto version = reader_.read<uint32_t>();
    require<UnsupportedError>(version != 2U << 24 && version != 3U << 24, "big-endian GGUF files are not supported");
    require<ModelError>(version > 0 && version < 256, "it has the impossible version {}", version);
    require<UnsupportedError>(version == 2 || version == 3, "it is version {} of GGUF; 2 and 3 are supported", version);
    tensor_count_ = read_count("tensors", kMaxEntries);
    for (uint64_t left = read_count("keys", kMaxEntries); left > 0; --left) {
      const std::string key = read_text();
      require<ModelError>(!metadata_.contains(key), "it has the key {:.200?} twice", key);
      metadata_[key] = read_value(read_type(), 0);
    }
  }

  json& metadata() { return metadata_; }

  void read_tensors(TensorTable& table) {
    struct Entry {
      std::string name;
      StoredTensor tensor;
      uint64_t offset = 0;
    };
    std::vector<Entry> entries;
    while (entries.size() < tensor_count_) {
      std::string name = read_text();
      std::vector<int64_t> shape = read_shape(name);
      StoredTensor tensor = tensor_of_type(reader_.read<uint32_t>());
      tensor.shape = std::move(shape);
      entries.push_back({std::move(name), std::move(tensor), reader_.read<uint64_t>()});
    }

    const uint64_t alignment = Settings(metadata_).size("general.alignment", 32);
    require<ModelError>(std::has_single_bit(alignment), "its alignment of {} is no power of two", alignment);
    const uint64_t start = round_up<uint64_t>(file_.bytes.size() - reader_.rest().size(), alignment);
    const std::span<const std::byte> data = file_.bytes.subspan(std::min<uint64_t>(start, file_.bytes.size()));

    // A tensor of an unknown type is taken to fill its place, so that it can be refused for what it is.
    std::ranges::stable_sort(entries, {}, &Entry::offset);
    std::vector<ByteRange> ranges;
    for (const auto& [name, tensor, offset] : entries) {
      const uint64_t next = ranges.size() + 1 < entries.size() ? entries[ranges.size() + 1].offset : data.size();
      ranges.push_back({offset, stored_bytes(name, tensor).value_or(std::max(next, offset) - offset), name});
    }
    require_tiling(ranges, data.size(), alignment);
    for (size_t index = 0; auto& [name, tensor, offset] : entries) {
      tensor.data = {data.subspan(offset, ranges[index++].size), file_.owner, file_.backing};
      table.add(name, std::move(tensor));
    }
  }

 private:
  // Of things that take a byte or more each.
  uint64_t read_count(std::string_view what, uint64_t most) {
    const auto count = reader_.read<uint64_t>();
    require<ModelError>(count <= reader_.rest().size(), "it is cut short or damaged: it has {} bytes left for {} {}",
                        reader_.rest().size(), count, what);
    require<ModelError>(count <= most, "it has too many {} to be read", what);
    return count;
  }

  std::string read_text() {
    const uint64_t size = read_count("bytes of text", text_bytes_left_);
    text_bytes_left_ -= size;
    return std::string(formats::as_text(reader_.take(size)));
  }

  ValueType read_type() {
    const auto number = reader_.read<uint32_t>();
    require<ModelError>(number <= static_cast<uint32_t>(ValueType::kF64), "a value has the unknown type {}", number);
    return static_cast<ValueType>(number);
  }

  json read_value(ValueType type, int depth) {
    switch (type) {
      case ValueType::kU8:
        return reader_.read<uint8_t>();
      case ValueType::kI8:
        return reader_.read<int8_t>();
      case ValueType::kU16:
        return reader_.read<uint16_t>();
      case ValueType::kI16:
        return reader_.read<int16_t>();
      case ValueType::kU32:
        return reader_.read<uint32_t>();
      case ValueType::kI32:
        return reader_.read<int32_t>();
      case ValueType::kU64:
        return reader_.read<uint64_t>();
      case ValueType::kI64:
        return reader_.read<int64_t>();
      case ValueType::kF32:
        return reader_.read<float>();
      case ValueType::kF64:
        return reader_.read<double>();
      case ValueType::kBool:
        return reader_.read<uint8_t>() != 0;
      case ValueType::kString:
        return read_text();
      case ValueType::kArray:
        break;
    }
    require<ModelError>(depth < kMaxNesting, "its arrays are nested more than {} deep", kMaxNesting);
    const ValueType item = read_type();
    const uint64_t count = read_count("values", values_left_);
    values_left_ -= count;
    json::array_t items;
    while (items.size() < count) items.push_back(read_value(item, depth + 1));
    return items;
  }

  // The file lists the fastest axis first.
  std::vector<int64_t> read_shape(const std::string& name) {
    const auto rank = reader_.read<uint32_t>();
    require<ModelError>(rank <= kMaxAxes, "the tensor {:.200?} has {} axes", name, rank);
    std::vector<int64_t> shape(rank);
    for (size_t axis = rank; axis-- > 0;) shape[axis] = reader_.read<int64_t>();
    return shape;
  }

  formats::SharedBytes file_;
  formats::ByteReader reader_;
  json metadata_ = json::object();
  uint64_t tensor_count_ = 0;
  uint64_t values_left_ = kMaxValues;
  uint64_t text_bytes_left_ = kMaxTextBytes;
};

struct Split {
  explicit Split(const json& metadata) {
    Settings settings(metadata);
    index = settings.count("split.no", 0);
    count = std::max<int64_t>(1, settings.count("split.count", 1));
    tensors = count > 1 ? settings.count("split.tensors.count") : 0;
    require<ModelError>(index < count, "it says that it is split {} of {}", index + 1, count);
  }

  std::string suffix(int64_t of_index) const { return fmt::format("-{:05}-of-{:05}.gguf", of_index + 1, count); }

  int64_t index;
  int64_t count;
  int64_t tensors;  // in all
};

// The storage's own file is the split `own`.
std::string name_of_split(const formats::Storage& storage, const Split& own, int64_t index) {
  const std::string name = os::to_text(storage.path().filename());
  const std::string suffix = own.suffix(own.index);
  require<ModelError>(name.ends_with(suffix),
                      "it is one of {} splits, so it must be loaded by a path that ends in {:?}, beside the others",
                      own.count, suffix);
  return name.substr(0, name.size() - suffix.size()) + own.suffix(index);
}

// Reads the tensors too if there is a table for them.
json read_other_split(formats::Storage& storage, const Split& own, int64_t index, TensorTable* tensors) {
  const std::string name = name_of_split(storage, own, index);
  const formats::SharedBytes file = storage.sibling(name);
  return with_context(fmt::format("in {:?}", name), [&] {
    GgufReader reader(file);
    const Split split(reader.metadata());
    require<ModelError>(split.index == index && split.count == own.count && split.tensors == own.tensors,
                        "it is split {} of {}, of a model with {} tensors", split.index + 1, split.count,
                        split.tensors);
    if (tensors) reader.read_tensors(*tensors);
    return std::move(reader.metadata());
  });
}

}  // namespace

bool is_gguf(std::span<const std::byte> bytes) { return formats::as_text(bytes).starts_with("GGUF"); }

GgufFile read_gguf(formats::Storage& storage) {
  GgufReader reader(storage.model());
  GgufFile file;
  reader.read_tensors(file.tensors);
  file.metadata = std::move(reader.metadata());
  const Split own(file.metadata);
  for (int64_t index = 0; index < own.count; ++index) {
    if (index == own.index) continue;
    json metadata = read_other_split(storage, own, index, &file.tensors);
    if (index == 0) file.metadata = std::move(metadata);
  }
  require<ModelError>(own.count == 1 || std::cmp_equal(file.tensors.size(), own.tensors),
                      "its splits hold {} tensors, but say that they hold {}", file.tensors.size(), own.tensors);
  return file;
}

json read_gguf_metadata(const std::filesystem::path& path) {
  formats::Storage storage(path);
  json metadata;
  storage.read([&] {
    with_context("cannot read " + storage.description(), [&] {
      metadata = std::move(GgufReader(storage.model()).metadata());
      if (const Split own(metadata); own.index > 0) metadata = read_other_split(storage, own, 0, nullptr);
    });
  });
  return metadata;
}

}  // namespace pumice::language
