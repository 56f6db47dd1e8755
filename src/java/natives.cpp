// The native methods of org.pumice.Native. Java makes sure that every handle is alive for the length of a call.
#include <algorithm>

#include "entry.hpp"
#include "records.hpp"
#include "signals.hpp"

namespace pumice::java {
namespace {

using Arrays = std::vector<pumice_array*>;

/// Calls a C function whose last parameter receives its result.
template <typename Result>
Result result_of(auto function, auto... arguments) {
  Result result = {};
  check(function(arguments..., &result));
  return result;
}

Text version() { return pumice_version(); }

pumice_token* create_token() { return result_of<pumice_token*>(pumice_token_create); }

// ---- Devices

std::vector<DeviceInfo> list_devices() {
  const SignalWatch watch;
  std::vector<DeviceInfo> devices;
  const auto add = [](void* list, const pumice_device_info* info) {
    static_cast<std::vector<DeviceInfo>*>(list)->emplace_back(*info);
  };
  check(pumice_list_devices(add, &devices));
  return devices;
}

pumice_device* open_device(const Text& uri) {
  const SignalWatch watch;
  return result_of<pumice_device*>(pumice_device_open, uri.c_str());
}

DeviceInfo describe_device(const pumice_device* device) {
  return DeviceInfo(result_of<pumice_device_info>(pumice_device_describe, device));
}

pumice_memory_stats memory_stats(const pumice_device* device) {
  return result_of<pumice_memory_stats>(pumice_device_memory_stats, device);
}

void trim(const pumice_device* device) { check(pumice_device_trim(device)); }

// ---- Arrays

pumice_array* create_array(const pumice_device* device, const Input& input) {
  const pumice_tensor tensor = input.view().tensor;
  return result_of<pumice_array*>(pumice_array_create, device, &tensor);
}

pumice_tensor view_array(const pumice_array* array) { return result_of<pumice_tensor>(pumice_array_view, array); }

void wait_for_array(const pumice_array* array) { check(pumice_array_wait(array)); }

void read_array(const pumice_array* array, pumice_dtype dtype, Bytes destination) {
  check(pumice_array_read(array, dtype, destination.data(), destination.size()));
}

// ---- Options

pumice_options* create_options() { return result_of<pumice_options*>(pumice_options_create); }

void set_device(pumice_options* options, const pumice_device* device) {
  check(pumice_options_set_device(options, device));
}

void set_precision(pumice_options* options, pumice_precision precision) {
  check(pumice_options_set_precision(options, precision));
}

void set_dim(pumice_options* options, const Text& name, int64_t size) {
  check(pumice_options_set_dim(options, name.c_str(), size));
}

void set_max_dim(pumice_options* options, const Text& name, int64_t size) {
  check(pumice_options_set_max_dim(options, name.c_str(), size));
}

void add_output(pumice_options* options, const Text& name) { check(pumice_options_add_output(options, name.c_str())); }

void add_state(pumice_options* options, const Text& output, const Text& input) {
  check(pumice_options_add_state(options, output.c_str(), input.c_str()));
}

void set_token(pumice_options* options, const pumice_token* token) { check(pumice_options_set_token(options, token)); }

// ---- Models

pumice_model* load_file(const Text& path, const pumice_options* options) {
  return result_of<pumice_model*>(pumice_model_load, path.c_str(), options);
}

pumice_model* load_bytes(Bytes bytes, const pumice_options* options) {
  return result_of<pumice_model*>(pumice_model_load_bytes, bytes.data(), bytes.size(), options);
}

void save(const pumice_model* model, const Text& path, bool current_state) {
  check(pumice_model_save(model, path.c_str(), current_state ? 1 : 0));
}

pumice_model* clone_model(const pumice_model* model) { return result_of<pumice_model*>(pumice_model_clone, model); }

pumice_device* device_of(const pumice_model* model) { return result_of<pumice_device*>(pumice_model_device, model); }

pumice_model* function_of(const pumice_model* model, const Text& name) {
  return result_of<pumice_model*>(pumice_model_function, model, name.c_str());
}

template <typename Item>
std::vector<Item> list_of(auto function, const pumice_model* model) {
  size_t count = 0;
  const auto* items = function(model, &count);
  return std::vector<Item>(items, items + count);
}

auto inputs_of(const pumice_model* model) { return list_of<pumice_tensor_info>(pumice_model_inputs, model); }
auto outputs_of(const pumice_model* model) { return list_of<pumice_tensor_info>(pumice_model_outputs, model); }
auto states_of(const pumice_model* model) { return list_of<pumice_tensor_info>(pumice_model_states, model); }
auto functions_of(const pumice_model* model) { return list_of<Text>(pumice_model_functions, model); }

Arrays call_with(auto function, const pumice_model* model, const std::vector<Input>& inputs, auto... rest) {
  std::vector<pumice_input> views(inputs.size());
  std::ranges::transform(inputs, views.begin(), &Input::view);
  size_t count = 0;
  pumice_model_outputs(model, &count);
  Arrays outputs(count);
  check(function(model, views.data(), views.size(), outputs.data(), outputs.size(), rest...));
  return outputs;
}

Arrays run(const pumice_model* model, const std::vector<Input>& inputs, const pumice_token* token) {
  return call_with(pumice_model_run, model, inputs, token);
}

Arrays start(const pumice_model* model, const std::vector<Input>& inputs) {
  return call_with(pumice_model_start, model, inputs);
}

pumice_array* get_state(const pumice_model* model, const Text& name) {
  return result_of<pumice_array*>(pumice_model_get_state, model, name.c_str());
}

void set_state(const pumice_model* model, const Input& value) {
  const pumice_input view = value.view();
  check(pumice_model_set_state(model, &view));
}

void reset_state(const pumice_model* model, const Text& name) { check(pumice_model_reset_state(model, name.c_str())); }

// The address of a function in another DLL is no constant, so these cannot be template arguments themselves.
void cancel_token(pumice_token* token) { pumice_token_cancel(token); }
void release_token(pumice_token* token) { pumice_token_release(token); }
void release_device(pumice_device* device) { pumice_device_release(device); }
void release_array(pumice_array* array) { pumice_array_release(array); }
void release_options(pumice_options* options) { pumice_options_release(options); }
void release_model(pumice_model* model) { pumice_model_release(model); }

std::vector<NativeMethod> native_methods() {
  return {
      method<version>("version"),
      method<collect_messages>("collectMessages"),
      method<create_token>("createToken"),
      method<cancel_token>("cancelToken"),
      method<release_token>("releaseToken"),
      method<list_devices>("listDevices"),
      method<open_device>("openDevice"),
      method<describe_device>("describeDevice"),
      method<memory_stats>("memoryStats"),
      method<trim>("trim"),
      method<release_device>("releaseDevice"),
      method<create_array>("createArray"),
      method<view_array>("typeOfArray"),
      method<wait_for_array>("waitForArray"),
      method<read_array>("readArray"),
      method<release_array>("releaseArray"),
      method<create_options>("createOptions"),
      method<set_device>("setDevice"),
      method<set_precision>("setPrecision"),
      method<set_dim>("setDim"),
      method<set_max_dim>("setMaxDim"),
      method<add_output>("addOutput"),
      method<add_state>("addState"),
      method<set_token>("setToken"),
      method<release_options>("releaseOptions"),
      method<load_file>("loadFile"),
      method<load_bytes>("loadBytes"),
      method<save>("save"),
      method<clone_model>("cloneModel"),
      method<device_of>("deviceOf"),
      method<function_of>("functionOf"),
      method<inputs_of>("inputs"),
      method<outputs_of>("outputs"),
      method<states_of>("states"),
      method<functions_of>("functions"),
      method<run>("run"),
      method<start>("start"),
      method<get_state>("getState"),
      method<set_state>("setState"),
      method<reset_state>("resetState"),
      method<release_model>("releaseModel"),
  };
}

}  // namespace
}  // namespace pumice::java

// NOLINTNEXTLINE(readability-identifier-naming): the name is JNI's
extern "C" JNIEXPORT jint JNICALL JNI_OnLoad(JavaVM* vm, void* /*reserved*/) try {
  JNIEnv* env = nullptr;
  if (vm->GetEnv(reinterpret_cast<void**>(&env), JNI_VERSION_10) != JNI_OK) return JNI_ERR;
  pumice::java::remember_signal_handlers();
  pumice::java::register_methods(env, pumice::java::native_methods());
  return JNI_VERSION_10;
} catch (...) {
  return JNI_ERR;
}
