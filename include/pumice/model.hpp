// Loading and running models.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "pumice/array.hpp"
#include "pumice/device.hpp"
#include "pumice/profile.hpp"
#include "pumice/tuning.hpp"

namespace pumice {

namespace model {
class LoadedModel;
}

/// A dimension as the model declares it: unknown, fixed or named.
using Dimension = std::variant<std::monostate, int64_t, std::string>;

/// A classifier's output may be text or maps, which no array holds. It is then given as numbers, and these explain
/// them.
struct Labels {
  enum class Of : uint8_t {
    kElements,  ///< Each element, an i64, is the position of its label.
    kColumns,   ///< Each row is a map, from each label to the element in that label's column.
  };
  Of of = Of::kElements;
  std::vector<std::variant<int64_t, std::string>> values;
};

struct TensorInfo {
  std::string name;
  DType dtype = DType::kF32;
  std::optional<std::vector<Dimension>> shape;  ///< Empty where even the rank is unknown.
  std::optional<Labels> labels = {};            ///< Only of an output.
};

/// "f32[batch,3,?,?]"
PUMICE_API std::string describe_type(const TensorInfo& tensor);

enum class Precision : uint8_t {
  kModel,  ///< The model's own types.
  kF16,    ///< Permits 16-bit storage where the device gains from it. Inputs and outputs keep their types.
  kF32,    ///< Widens a 16-bit model.
  kBF16,   ///< Permits bf16 in products with weights, on a processor that has instructions for it.
};

/// How a language model's float weights are packed as it loads: in blocks of 32 codes that share a scale.
enum class Quantization : uint8_t { kNone, kQ4, kQ8 };

struct Input {
  std::string name;
  std::variant<HostView, Array> value;
  /// Gives the Array up to the call, which may put a result of its type and shape in its memory. Every later use of
  /// it throws InputError. Memory that a view or a snapshot shares is never changed.
  bool donate = false;
};

struct LoadOptions {
  std::optional<Device> device = {};  ///< By default, `get_first_device()`.
  Precision precision = Precision::kModel;
  std::map<std::string, int64_t> dims = {};  ///< Fixes named dimensions.
  /// Compiles and reserves memory at load for every size of these named dimensions up to the one given.
  std::map<std::string, int64_t> max_dims = {};
  /// The outputs to give, in this order. The rest are dropped, with the work that only they need.
  std::optional<std::vector<std::string>> outputs = {};
  /// Outputs that stay on the device, each with the input that it becomes in the next call. A name may hold one `*`.
  std::map<std::string, std::string> state = {};
  std::stop_token stop = {};
  /// Times candidate kernels whenever the model is compiled for new sizes, and stores the winners for later loads.
  std::optional<TuneOptions> tune = {};
  /// Loads only this one of the model's functions. `outputs` and `state` are for it, or else for the first.
  std::optional<std::string> function = {};
  /// Inputs that are fixed at copies of these values. They are then packed and folded as a model's own weights are.
  std::vector<Input> weights = {};
  Quantization quantize = Quantization::kNone;
};

struct Output {
  std::string name;
  Array value;
};

/// The results of a call, in the model's order.
class PUMICE_API Outputs {
 public:
  explicit Outputs(std::vector<Output> outputs) : outputs_(std::move(outputs)) {}

  const Array& at(std::string_view name) const;
  const Array& operator[](size_t position) const { return outputs_.at(position).value; }
  size_t size() const { return outputs_.size(); }
  auto begin() const { return outputs_.begin(); }
  auto end() const { return outputs_.end(); }

 private:
  std::vector<Output> outputs_;
};

struct SaveOptions {
  bool current_state = false;  ///< Stores not only the variables as they are now, but all state.
  std::stop_token stop = {};
};

struct ModelStats {
  uint64_t dispatches = 0;        ///< Kernel launches recorded for the sizes used last.
  uint64_t barriers = 0;          ///< How many of them wait for earlier ones.
  uint64_t kernels_compiled = 0;  ///< Distinct kernels built since the model was loaded.
  uint64_t recordings = 0;        ///< Times that the model was recorded, for new sizes or other donated inputs.
  uint64_t specializations = 0;   ///< Times that its graph was compiled.
  uint64_t weight_bytes = 0;
  uint64_t arena_bytes = 0;                ///< Working memory for the sizes used last.
  std::vector<std::string> cpu_fallbacks;  ///< Nodes that run on the CPU although the device is a GPU.
};

/// A compiled model. Copies share it, and any number of threads may run it at once. If it has state, they take turns.
class PUMICE_API Model {
 public:
  explicit Model(std::shared_ptr<model::LoadedModel> model) : impl_(std::move(model)) {}

  Device device() const;
  const std::vector<TensorInfo>& inputs() const;
  const std::vector<TensorInfo>& outputs() const;

  /// Runs the model and waits. The results are on the CPU.
  Outputs run(const std::vector<Input>& inputs, const std::stop_token& stop = {}) const;

  /// Starts the model and returns. The results stay on the device; host inputs may be reused at once.
  Outputs operator()(const std::vector<Input>& inputs) const;

  /// The names of the model's functions. A model as it was loaded calls the first.
  std::vector<std::string> functions() const;
  /// The same model, with the same state, but calling this function.
  Model function(std::string_view name) const;

  /// What is kept on the device, for all the functions. Each starts as the model's variable does, or as zeros.
  const std::vector<TensorInfo>& states() const;
  /// A snapshot, which later calls do not change.
  Array state(std::string_view name) const;
  void set_state(std::string_view name, const std::variant<HostView, Array>& value) const;
  /// Makes one state, or all, as at first. Resetting all also mends what a failed call has left.
  void reset_state(std::optional<std::string_view> name = {}) const;
  /// A model that shares this one's weights and kernels, and has a copy of its state.
  Model clone() const;

  /// Writes a module file with all the functions. Throws UnsupportedError for one whose open sizes cannot be kept.
  void save(const std::filesystem::path& path, const SaveOptions& options = {}) const;

  ModelStats stats() const;

  /// Times each kernel by the device's clock, over this many runs. The state stays as it is.
  Profile profile(const std::vector<Input>& inputs, int runs = 20, const std::stop_token& stop = {}) const;
  /// What tuning has measured for this model so far.
  std::vector<TunedStep> tuning() const;

  /// The optimised graph and its fused steps, as text for people. Its form is not public.
  std::string dump() const;

 private:
  friend Internals;
  std::shared_ptr<model::LoadedModel> impl_;
};

PUMICE_API Model load(const std::filesystem::path& path, const LoadOptions& options = {});

/// Loads a model from memory. The bytes are copied.
PUMICE_API Model load(std::span<const std::byte> bytes, const LoadOptions& options = {});

}  // namespace pumice
