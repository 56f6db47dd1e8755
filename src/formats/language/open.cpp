// Opening a language model as a bundle.
#include "formats/language/open.hpp"

#include "base/check.hpp"
#include "base/files.hpp"
#include "formats/language/gguf.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::language {
namespace {

constexpr const char* kConfigFile = "config.json";

// Its inputs are the ids, and then each layer's past keys and values. Its outputs are the logits, and then those with
// the new ones appended.
class CachedDecoder final : public Source {
 public:
  explicit CachedDecoder(std::shared_ptr<const Decoder> decoder) : decoder_(std::move(decoder)) {
    const Hyperparameters& sizes = decoder_->hyperparameters();
    inputs_.push_back({"input_ids", DType::kI64, std::vector<Dimension>{"batch", "length"}});
    outputs_.push_back({"logits", DType::kF32, std::vector<Dimension>{"batch", sizes.vocabulary}});
    const auto cache = [&](const char* time, int layer, const char* part) {
      return TensorInfo{fmt::format("{}.{}.{}", time, layer, part), decoder_->cache_dtype(),
                        std::vector<Dimension>{"batch", sizes.shared_heads, time, sizes.head_size}};
    };
    for (int layer = 0; layer < sizes.layers; ++layer) {
      for (const char* part : {"key", "value"}) {
        inputs_.push_back(cache("past", layer, part));
        outputs_.push_back(cache("present", layer, part));
      }
    }
  }

  const std::vector<TensorInfo>& inputs() const override { return inputs_; }
  const std::vector<TensorInfo>& outputs() const override { return outputs_; }
  std::vector<Literal> constants() const override { return decoder_->constants(); }

  std::vector<Value> build(Builder& builder, const std::vector<Value>& inputs) const override {
    const Size length = inputs[0].size(1);
    const Size past = inputs[1].size(2);
    require<ModelError>(builder.assume_at_most(1, length), "input_ids has no tokens");
    std::vector<Value> outputs = inputs;
    const auto attend = [&](int layer, Value q, Value k, Value v, AttentionOptions options) {
      const auto append = [&](size_t index, Value recent) {
        require<ModelError>(builder.assume_equal(inputs[index].size(0), recent.size(0)),
                            "the cache holds {} sequences, but input_ids has {}. Reset the state to start others",
                            inputs[index].size(0), recent.size(0));
        require<ModelError>(builder.assume_equal(inputs[index].size(2), past), "the caches differ in length");
        return outputs[index] = concat({inputs[index], recent}, 2);
      };
      const Value keys = append(2 * layer + 1, k);
      options.offset = past;
      return attention(q, keys, append(2 * layer + 2, v), options);
    };
    const Value positions = builder.iota(length) + index_scalar(builder, past);
    const Value x =
        decoder_->layers(decoder_->embed(inputs[0]), positions, 0, decoder_->hyperparameters().layers, attend);
    outputs[0] = decoder_->logits(take(x, 1, length - 1));
    return outputs;
  }

 private:
  std::shared_ptr<const Decoder> decoder_;
  std::vector<TensorInfo> inputs_;
  std::vector<TensorInfo> outputs_;
};

}  // namespace

std::filesystem::path main_file(const std::filesystem::path& path) {
  const std::string text = os::to_text(path);
  std::error_code ignored;  // opening the path will give the reason
  if (std::filesystem::is_directory(os::openable(path), ignored)) {
    require<ModelError>(std::filesystem::exists(os::openable(path / kConfigFile), ignored),
                        "cannot read the model {:?}: it is a folder with no {}. Give the path of the model's file",
                        text, kConfigFile);
    return path / kConfigFile;
  }
  require<ModelError>(!text.ends_with(".safetensors") && !text.ends_with(".safetensors.index.json"),
                      "{:?} is only part of a model. Give the path of the folder that holds it and {}", text,
                      kConfigFile);
  return path;
}

bool is_config(const formats::Storage& storage) {
  // A folder in memory has no names but those of the files beside that one.
  return storage.path().empty() ? !storage.externals().empty() : storage.path().filename() == kConfigFile;
}

bool is_checkpoint(const formats::Storage& storage) {
  return is_config(storage) || storage.path().extension() == ".gguf" || is_gguf(storage.model().bytes);
}

Bundle open_bundle(const formats::Storage& storage, const OpenOptions& options) {
  const std::shared_ptr<const Decoder> decoder = Decoder::open(storage, options);
  Bundle bundle = Bundle::of(std::make_shared<CachedDecoder>(decoder));
  bundle.saved.state = {{"present.*", "past.*"}};
  bundle.saved.precision = decoder->precision();
  bundle.files = decoder->files();
  return bundle;
}

}  // namespace pumice::language
