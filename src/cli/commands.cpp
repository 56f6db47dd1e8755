// What each subcommand does, and its report as text or JSON.
#include "cli/commands.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/check.hpp"
#include "base/files.hpp"
#include "base/visit.hpp"
#include "cli/inputs.hpp"
#include "cli/outputs.hpp"
#include "cli/tensor_files.hpp"
#include "cli/text.hpp"
#include "diagnostics/comparison.hpp"
#include "diagnostics/dumps.hpp"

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

void add_labels(Json& json, const TensorInfo& tensor) {
  if (!tensor.labels) return;
  Json& labels = json[tensor.labels->of == Labels::Of::kColumns ? "column_labels" : "labels"] = Json::array();
  for (const auto& label : tensor.labels->values)
    std::visit([&](const auto& value) { labels.push_back(value); }, label);
}

// A line with the first labels of the columns or of the elements, for an output that stands for maps or text.
std::string labels_line(const std::optional<Labels>& labels, const Tensor& numbers) {
  constexpr size_t kMostShown = 12;
  if (!labels) return "";
  const bool names_columns = labels->of == Labels::Of::kColumns;
  const size_t width = size_of(numbers.dtype);
  const size_t count = names_columns ? labels->values.size() : numbers.bytes.size() / width;
  std::string line = names_columns ? "  columns:" : "  as text:";
  for (size_t i = 0; i < std::min(count, kMostShown); ++i) {
    const size_t position = names_columns ? i : Scalar::load(numbers.dtype, &numbers.bytes[i * width]).bits();
    require<ModelError>(position < labels->values.size(), "the output {:?} has no label {}", numbers.name, position);
    line += match(
        labels->values[position], [](int64_t key) { return fmt::format(" {}", key); },
        [](const std::string& text) { return fmt::format(" {:?}", text); });
  }
  return line + (count > kMostShown ? " ...\n" : "\n");
}

Json json_of(const TensorInfo& tensor) {
  Json shape = tensor.shape ? Json::array() : Json();
  for (const Dimension& dimension : tensor.shape.value_or(std::vector<Dimension>())) {
    shape.push_back(
        match(dimension, [](std::monostate) { return Json(); }, [](const auto& size) { return Json(size); }));
  }
  Json json = {{"name", tensor.name}, {"dtype", name_of(tensor.dtype)}, {"shape", shape}};
  add_labels(json, tensor);
  return json;
}

Json json_of(const Tensor& tensor) {
  return {{"name", tensor.name}, {"dtype", name_of(tensor.dtype)}, {"shape", tensor.shape}};
}

Json json_of(const PreparedInput& input) {
  Json json = json_of(input.tensor);
  if (!input.source.empty()) json["source"] = input.source;
  if (!input.options.empty()) json["options"] = input.options;
  return json;
}

Json json_of(const MadeUpSize& size) {
  return {{"input", size.input}, {"axis", size.axis}, {"name", size.name ? Json(*size.name) : Json()}, {"size", 1}};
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
  const Progress progress("Loading the model");
  return load(arguments.model, options);
}

void print_with_inputs(const std::string& object, const Inputs& inputs) {
  Json report = Json::parse(object);
  report.update({{"inputs", json_of(inputs.prepared)}, {"made_up_sizes", json_of(inputs.made_up)}});
  print_json(report);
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
  const uint64_t weight_bytes = diagnostics::stored_weight_bytes(model);
  Inputs inputs;
  if (!arguments.picture.empty()) draw(model, arguments, inputs);
  if (arguments.dump) return fmt::print("{}", printable(model.dump(), Newlines::kKeep));
  if (arguments.json) {
    return print_json({{"device", json_of(device)},
                       {"functions", model.functions()},
                       {"inputs", json_of(model.inputs())},
                       {"outputs", json_of(model.outputs())},
                       {"weight_bytes", weight_bytes},
                       {"stats", json_of(stats)}});
  }
  Rows tensors;
  for (const TensorInfo& input : model.inputs()) tensors.push_back({"Input", input.name, describe_type(input)});
  for (const TensorInfo& output : model.outputs()) tensors.push_back({"Output", output.name, describe_type(output)});
  Rows facts = {{"Device", describe(device)}, {"Weights", byte_size(weight_bytes)}};
  if (stats.weight_bytes > 0) facts.back()[1] += fmt::format(" ({} on the device)", byte_size(stats.weight_bytes));
  if (model.functions().size() > 1) facts.push_back({"Functions", fmt::to_string(fmt::join(model.functions(), ", "))});
  add_fallbacks(facts, stats);
  if (!inputs.made_up.empty()) facts.push_back({"Picture", inputs.made_up_note()});
  fmt::print("{}\n{}", table(tensors), table(facts));
}

void compile(const Arguments& arguments) {
  Json files = Json::array();
  Inputs inputs;
  const Model model = load_model(arguments, open_device(arguments));
  for (const std::filesystem::path& path : write_model(model, arguments, inputs)) {
    std::error_code is_a_pipe;
    const uintmax_t bytes = std::filesystem::file_size(os::openable(path), is_a_pipe);
    if (is_a_pipe) continue;
    files.push_back({{"path", path.string()}, {"bytes", bytes}});
    if (!arguments.json) fmt::print("Wrote {} ({})\n", printable(path.string()), byte_size(bytes));
  }
  if (files.empty()) return;
  Json report = {{"files", files}};
  if (!inputs.made_up.empty()) report["made_up_sizes"] = json_of(inputs.made_up);
  if (arguments.json) return print_json(report);
  if (!inputs.made_up.empty()) fmt::print("{}\n", printable(inputs.made_up_note()));
}

void run(const Arguments& arguments) {
  const Model model = load_model(arguments, open_device(arguments));
  const Inputs inputs = read_inputs(model, arguments);
  require_writable({arguments.output}, model, arguments);
  std::vector<Tensor> results;
  for (const auto& [name, array] : inputs.in_first_call([&] { return model.run(inputs.views()); })) {
    const HostView view = array.host_view();
    results.push_back(
        {.name = name, .dtype = view.dtype, .shape = view.shape, .bytes = {view.bytes.begin(), view.bytes.end()}});
  }
  const bool shows_values = arguments.output.empty();
  if (!shows_values) write_tensors(arguments.output, results);
  if (arguments.json) {
    Json outputs = json_of(results);
    for (size_t index = 0; index < results.size(); ++index) add_labels(outputs[index], model.outputs()[index]);
    for (size_t index = 0; shows_values && index < results.size(); ++index) {
      size_t next = 0;
      outputs[index]["values"] = values_of(results[index], 0, next);
    }
    return print_json({{"device", json_of(model.device().info())},
                       {"inputs", json_of(inputs.prepared)},
                       {"made_up_sizes", json_of(inputs.made_up)},
                       {"outputs", std::move(outputs)}});
  }
  fmt::print("Ran on {}\n", describe(model.device().info()));
  const auto was_made = [](const PreparedInput& input) { return !input.source.empty(); };
  if (std::ranges::any_of(inputs.prepared, was_made)) fmt::print("{}", table(inputs.rows()));
  for (size_t index = 0; const Tensor& result : results) {
    fmt::print("{}: {}\n{}", printable(result.name), type_of(result), shows_values ? elements_of(result) : "");
    fmt::print("{}", labels_line(model.outputs()[index++].labels, result));
  }
  if (!shows_values) fmt::print("Wrote {}\n", printable(arguments.output));
}

void bench(const Arguments& arguments) {
  const Device device = open_device(arguments);
  const Clock::time_point start = Clock::now();
  const Model model = load_model(arguments, device);
  const double load_time = milliseconds_since(start);
  const Inputs given = all_inputs(model, arguments);
  const std::vector<Input> inputs = given.views();

  const double first_time = given.in_first_call([&] { return time_one_run(model, inputs); });
  for (const Clock::time_point warm = Clock::now() + kWarmUp; Clock::now() < warm;) model.run(inputs);
  std::vector<double> times(arguments.runs);
  std::ranges::generate(times, [&] { return time_one_run(model, inputs); });
  std::ranges::sort(times);
  const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;

  const ModelStats stats = model.stats();
  if (arguments.json) {
    return print_json({{"device", json_of(device.info())},
                       {"inputs", json_of(given.prepared)},
                       {"made_up_sizes", json_of(given.made_up)},
                       {"load_ms", load_time},
                       {"first_run_ms", first_time},
                       {"runs", times.size()},
                       {"median_ms", median},
                       {"min_ms", times.front()},
                       {"max_ms", times.back()},
                       {"stats", json_of(stats)}});
  }
  Rows rows = {{"Device", describe(device.info())}};
  std::ranges::move(given.rows(), std::back_inserter(rows));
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
  const Inputs inputs = all_inputs(load_model(arguments, reference), arguments);
  LoadOptions options = arguments.load;
  options.device = device;
  const auto [tolerance, outputs, parting] = inputs.in_first_call([&] {
    return diagnostics::compare_devices(arguments.model, options, reference, inputs.views(), arguments.tolerance);
  });
  // One device can differ from itself only by its precision, since the reference runs in f32.
  const bool compared = device.info().uri != reference.info().uri ||
                        std::ranges::any_of(outputs, [](const auto& output) { return output.error != 0; });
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
                {"inputs", json_of(inputs.prepared)},
                {"made_up_sizes", json_of(inputs.made_up)},
                {"compared", compared},
                {"tolerance", tolerance},
                {"outputs", json_of(outputs)},
                {"agrees", differing == outputs.end()},
                {"first_difference", first}});
  } else if (!compared) {
    fmt::print(
        "This compared nothing, since {} is both the device and the reference.\n"
        "Name a second device with --device or --reference; `pumice devices` lists them.\n",
        printable(describe(device.info())));
  } else {
    Rows rows = {{"Device", describe(device.info())}, {"Reference", describe(reference.info())}};
    std::ranges::move(inputs.rows(), std::back_inserter(rows));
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
