// What each subcommand does, and its report as text or JSON.
#include "cli/commands.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/check.hpp"
#include "base/visit.hpp"
#include "cli/inputs.hpp"
#include "cli/outputs.hpp"
#include "cli/tensor_files.hpp"
#include "cli/text.hpp"
#include "diagnostics/comparison.hpp"

namespace pumice::cli {
namespace {

using formats::Tensor;
using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

// Long enough for a GPU's clock to rise.
constexpr std::chrono::milliseconds kWarmUp(200);

void print_json(const Json& report) { fmt::print("{}\n", report.dump(-1, ' ', false, Json::error_handler_t::replace)); }

Json json_of(const DeviceInfo& device) {
  return {{"device_id", device.device_id},
          {"name", device.name},
          {"uri", device.uri},
          {"type", device.type},
          {"vendor", device.vendor},
          {"memory_bytes", device.memory_bytes},
          {"uuid", device.uuid}};
}

Json json_of(const ModelStats& stats) {
  return {{"dispatches", stats.dispatches},
          {"barriers", stats.barriers},
          {"kernels_compiled", stats.kernels_compiled},
          {"recordings", stats.recordings},
          {"specializations", stats.specializations},
          {"weight_bytes", stats.weight_bytes},
          {"arena_bytes", stats.arena_bytes},
          {"cpu_fallbacks", stats.cpu_fallbacks}};
}

Json json_of(const TensorInfo& tensor) {
  Json shape = tensor.shape ? Json::array() : Json();
  for (const Dimension& dimension : tensor.shape.value_or(std::vector<Dimension>())) {
    shape.push_back(
        match(dimension, [](std::monostate) { return Json(); }, [](const auto& size) { return Json(size); }));
  }
  return {{"name", tensor.name}, {"dtype", name_of(tensor.dtype)}, {"shape", shape}};
}

Json json_of(const Tensor& tensor) {
  return {{"name", tensor.name}, {"dtype", name_of(tensor.dtype)}, {"shape", tensor.shape}};
}

Json json_of(const diagnostics::Difference& difference) {
  return {{"name", difference.name},
          {"error", std::isinf(difference.error) ? Json("Infinity") : Json(difference.error)},
          {"agrees", difference.is_tolerated},
          {"worst", difference.worst}};
}

template <typename Item>
Json json_of(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(json_of(item));
  return list;
}

Json json_of(Scalar value) {
  if (value.dtype() == DType::kBool) return value.bits() != 0;
  if (is_unsigned_integer(value.dtype())) return value.bits();
  if (is_integer(value.dtype())) return value.integer();
  // JSON has no numbers for these. The names are the ones that Python's float() and JavaScript's Number() read.
  if (std::isnan(value.real())) return "NaN";
  if (std::isinf(value.real())) return value.real() < 0 ? "-Infinity" : "Infinity";
  return value.real();
}

/// Nested lists of the elements from `next` on, which it advances.
Json values_of(const Tensor& tensor, size_t axis, size_t& next) {
  if (axis == tensor.shape.size()) return json_of(tensor.at(next++));
  Json list = Json::array();
  for (int64_t index = 0; index < tensor.shape[axis]; ++index) list.push_back(values_of(tensor, axis + 1, next));
  return list;
}

std::string describe(const DeviceInfo& device) { return fmt::format("{} ({})", device.uri, device.name); }

void add_fallbacks(Rows& rows, const ModelStats& stats) {
  if (!stats.cpu_fallbacks.empty())
    rows.push_back({"On the CPU", fmt::to_string(fmt::join(stats.cpu_fallbacks, ", "))});
}

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

double time_one_run(const Model& model, const std::vector<Input>& inputs) {
  const Clock::time_point start = Clock::now();
  model.run(inputs);
  return milliseconds_since(start);
}

/// Empty if PUMICE_DEFAULT_DEVICE names none that opens, which is just when the list is wanted.
std::string default_uri() {
  try {
    const std::string uri = get_first_device().info().uri;
    return uri.substr(0, uri.find('?'));  // the list has no options
  } catch (const Error& error) {
    fmt::print(stderr, "Warning: there is no default device: {}\n", printable(error.what(), Newlines::kKeep));
    return "";
  }
}

}  // namespace

Device open_device(const Arguments& arguments) {
  return arguments.device.empty() ? get_first_device() : get_device(arguments.device);
}

Model load_model(const Arguments& arguments, const Device& device) {
  LoadOptions options = arguments.load;
  options.device = device;
  return load(arguments.model, options);
}

void list_devices(const Arguments& arguments) {
  const std::string preferred = default_uri();
  Json report = Json::array();
  Rows rows = {{"URI", "Type", "Memory", "Name"}};
  for (const std::string& driver : query_available_drivers()) {
    for (const DeviceInfo& device : get_driver(driver).query_available_devices()) {
      const bool is_default = device.uri == preferred;
      report.emplace_back(json_of(device))["default"] = is_default;
      rows.push_back(
          {device.uri, device.type, byte_size(device.memory_bytes), device.name, is_default ? "(default)" : ""});
    }
  }
  if (arguments.json) return print_json(report);
  fmt::print("{}", table(rows));
}

void inspect(const Arguments& arguments) {
  const Model model = load_model(arguments, open_device(arguments));
  const DeviceInfo device = model.device().info();
  const ModelStats stats = model.stats();
  if (!arguments.picture.empty()) draw(model, arguments);
  if (arguments.dump) return fmt::print("{}", printable(model.dump(), Newlines::kKeep));
  if (arguments.json) {
    return print_json({{"device", json_of(device)},
                       {"functions", model.functions()},
                       {"inputs", json_of(model.inputs())},
                       {"outputs", json_of(model.outputs())},
                       {"stats", json_of(stats)}});
  }
  Rows tensors;
  for (const TensorInfo& input : model.inputs()) tensors.push_back({"Input", input.name, describe_type(input)});
  for (const TensorInfo& output : model.outputs()) tensors.push_back({"Output", output.name, describe_type(output)});
  Rows facts = {{"Device", describe(device)}, {"Weights", byte_size(stats.weight_bytes)}};
  if (model.functions().size() > 1) facts.push_back({"Functions", fmt::to_string(fmt::join(model.functions(), ", "))});
  add_fallbacks(facts, stats);
  fmt::print("{}\n{}", table(tensors), table(facts));
}

void compile(const Arguments& arguments) {
  Json files = Json::array();
  for (const std::filesystem::path& path : write_model(load_model(arguments, open_device(arguments)), arguments)) {
    std::error_code is_a_pipe;
    const uintmax_t bytes = std::filesystem::file_size(path, is_a_pipe);
    if (is_a_pipe) continue;
    files.push_back({{"path", path.string()}, {"bytes", bytes}});
    if (!arguments.json) fmt::print("Wrote {} ({})\n", printable(path.string()), byte_size(bytes));
  }
  if (arguments.json && !files.empty()) print_json({{"files", files}});
}

void run(const Arguments& arguments) {
  const Model model = load_model(arguments, open_device(arguments));
  const std::vector<Tensor> inputs = read_inputs(model, arguments.inputs);
  require_writable({arguments.output}, model, arguments);
  std::vector<Tensor> results;
  for (const auto& [name, array] : model.run(as_inputs(inputs))) {
    const HostView view = array.host_view();
    results.push_back(
        {.name = name, .dtype = view.dtype, .shape = view.shape, .bytes = {view.bytes.begin(), view.bytes.end()}});
  }
  const bool shows_values = arguments.output.empty();
  if (!shows_values) write_tensors(arguments.output, results);
  if (arguments.json) {
    Json outputs = json_of(results);
    for (size_t index = 0; shows_values && index < results.size(); ++index) {
      size_t next = 0;
      outputs[index]["values"] = values_of(results[index], 0, next);
    }
    return print_json({{"device", json_of(model.device().info())}, {"outputs", std::move(outputs)}});
  }
  fmt::print("Ran on {}\n", describe(model.device().info()));
  for (const Tensor& result : results) {
    fmt::print("{}: {}\n{}", printable(result.name), type_of(result), shows_values ? elements_of(result) : "");
  }
  if (!shows_values) fmt::print("Wrote {}\n", printable(arguments.output));
}

void bench(const Arguments& arguments) {
  const Device device = open_device(arguments);
  const Clock::time_point start = Clock::now();
  const Model model = load_model(arguments, device);
  const double load_time = milliseconds_since(start);
  const std::vector<Tensor> tensors = all_inputs(model, arguments.inputs);
  const std::vector<Input> inputs = as_inputs(tensors);

  const double first_time = time_one_run(model, inputs);
  for (const Clock::time_point warm = Clock::now() + kWarmUp; Clock::now() < warm;) model.run(inputs);
  std::vector<double> times(arguments.runs);
  std::ranges::generate(times, [&] { return time_one_run(model, inputs); });
  std::ranges::sort(times);
  const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;

  const ModelStats stats = model.stats();
  if (arguments.json) {
    return print_json({{"device", json_of(device.info())},
                       {"inputs", json_of(tensors)},
                       {"load_ms", load_time},
                       {"first_run_ms", first_time},
                       {"runs", times.size()},
                       {"median_ms", median},
                       {"min_ms", times.front()},
                       {"max_ms", times.back()},
                       {"stats", json_of(stats)}});
  }
  Rows rows = {{"Device", describe(device.info())}};
  for (const Tensor& tensor : tensors) rows.push_back({"Input", tensor.name + ": " + type_of(tensor)});
  rows.push_back({"Load", fmt::format("{:.1f} ms", load_time)});
  rows.push_back({"First run", fmt::format("{:.3f} ms", first_time)});
  rows.push_back({"Median", fmt::format("{:.3f} ms, host to host ({} runs, {:.3f} to {:.3f})", median, times.size(),
                                        times.front(), times.back())});
  rows.push_back({"Dispatches", fmt::to_string(stats.dispatches)});
  rows.push_back(
      {"Memory", byte_size(stats.weight_bytes) + " of weights, " + byte_size(stats.arena_bytes) + " to work in"});
  add_fallbacks(rows, stats);
  fmt::print("{}", table(rows));
}

void check(const Arguments& arguments) {
  const Device device = open_device(arguments);
  const Device reference = get_device(arguments.reference);
  const std::vector<Tensor> tensors = all_inputs(load_model(arguments, reference), arguments.inputs);
  LoadOptions options = arguments.load;
  options.device = device;
  const auto [tolerance, outputs, parting] =
      diagnostics::compare_devices(arguments.model, options, reference, as_inputs(tensors), arguments.tolerance);
  const auto differing = std::ranges::find(outputs, false, &diagnostics::Difference::is_tolerated);

  if (arguments.json) {
    Json first;
    if (parting)
      first = {{"node", parting->node},
               {"position", parting->position},
               {"nodes", parting->nodes},
               {"value", json_of(parting->difference)}};
    print_json({{"device", json_of(device.info())},
                {"reference", json_of(reference.info())},
                {"inputs", json_of(tensors)},
                {"tolerance", tolerance},
                {"outputs", json_of(outputs)},
                {"agrees", differing == outputs.end()},
                {"first_difference", first}});
  } else {
    Rows rows = {{"Device", describe(device.info())}, {"Reference", describe(reference.info())}};
    for (const Tensor& tensor : tensors) rows.push_back({"Input", tensor.name + ": " + type_of(tensor)});
    for (const diagnostics::Difference& output : outputs) {
      rows.push_back({"Output", fmt::format("{}: {}, with an error of {:.2g}", output.name,
                                            output.is_tolerated ? "agrees" : "differs", output.error)});
    }
    rows.push_back({"Tolerance", fmt::format("{:g}", tolerance)});
    fmt::print("{}", table(rows));
  }
  if (differing == outputs.end()) return;
  std::fflush(stdout);
  if (!parting) {
    fail<Error>(
        "the output {:?} differs, in a model with state or with sizes that data decides, so no node can be named: {}",
        differing->name, differing->worst);
  }
  fail<Error>("the results part at node {:?} ({} of {}), with an error of {:.2g}: {}", parting->node, parting->position,
              parting->nodes, parting->difference.error, parting->difference.worst);
}

}  // namespace pumice::cli
