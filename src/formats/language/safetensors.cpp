// The safetensors files of a Hugging Face folder.
//
//   the header's length, in 8 bytes | JSON: {name: {dtype, shape, data_offsets: [start, end]}} | data
#include "formats/language/safetensors.hpp"

#include <algorithm>

#include "formats/language/reading.hpp"
#include "formats/language/settings.hpp"
#include "formats/tensors/bytes.hpp"
#include "graph/size.hpp"

namespace pumice::language {
namespace {

using nlohmann::json;

constexpr const char* kOnlyFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

std::vector<int64_t> read_integers(const std::string& name, const json& entry, const char* key) {
  constexpr size_t kMostIntegers = 16;
  const auto list = entry.find(key);
  const auto fits = [](const json& item) { return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX; };
  require<ModelError>(list != entry.end() && list->is_array() && list->size() <= kMostIntegers &&
                          std::all_of(list->begin(), list->end(), fits),
                      "the tensor {:.200?} has no valid {}", name, key);
  return list->get<std::vector<int64_t>>();
}

void read_shard(const formats::SharedBytes& file, TensorTable& table) {
  formats::ByteReader reader(file.bytes);
  require<ModelError>(!formats::as_text(file.bytes).starts_with("version https://git-lfs"),
                      "it is only Git LFS's pointer to the weights, which `git lfs pull` fetches");
  json header = parse_json_object(reader.take(reader.read<uint64_t>()));
  header.erase("__metadata__");

  std::vector<ByteRange> ranges;
  for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
    const std::vector<int64_t> ends = read_integers(name, entry, "data_offsets");
    require<ModelError>(ends.size() == 2 && ends[0] <= ends[1], "the tensor {:.200?} has no valid data_offsets", name);
    ranges.push_back({static_cast<uint64_t>(ends[0]), static_cast<uint64_t>(ends[1] - ends[0]), name});
  }
  require_tiling(ranges, reader.rest().size(), 1);

  for (const ByteRange& range : ranges) {
    const std::string name(range.name);
    const std::string type = Settings(header[name]).text("dtype");
    StoredTensor tensor{.type = fmt::format("{:.20?}", type),
                        .floats = float_type_named(type),
                        .shape = read_integers(name, header[name], "shape"),
                        .data = {reader.rest().subspan(range.start, range.size), file.owner, file.backing}};
    const uint64_t elements = count_elements(name, tensor.shape);
    if (tensor.floats && elements * size_of(*tensor.floats) != range.size)
      fail<ModelError>("the tensor {:.200?} is {}{}, but has {} bytes", name, type, to_string(tensor.shape),
                       range.size);
    table.add(name, std::move(tensor));
  }
}

std::set<std::string> list_shards(formats::Storage& storage) {
  if (storage.has_sibling(kOnlyFile)) return {kOnlyFile};
  require<ModelError>(storage.has_sibling(kIndexFile),
                      "the folder has neither {} nor {}. Weights in a GGUF or ONNX file are loaded by that file's path",
                      kOnlyFile, kIndexFile);
  const formats::SharedBytes file = storage.sibling(kIndexFile);
  return with_context(fmt::format("in {:?}", kIndexFile), [&] {
    const json index = parse_json_object(file.bytes);
    const auto map = index.find("weight_map");
    require<ModelError>(map != index.end() && map->is_object(), "it has no \"weight_map\"");
    std::set<std::string> shards;
    for (const json& shard : *map) {
      require<ModelError>(shard.is_string(), "its \"weight_map\" must hold the names of files");
      shards.insert(shard.get<std::string>());
    }
    return shards;
  });
}

}  // namespace

TensorTable read_safetensors(formats::Storage& storage) {
  TensorTable table;
  for (const std::string& name : list_shards(storage)) {
    const formats::SharedBytes file = storage.sibling(name);
    with_context(fmt::format("in {:?}", name), [&] { read_shard(file, table); });
  }
  return table;
}

}  // namespace pumice::language
