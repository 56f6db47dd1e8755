// Testing a device with no model: each family of kernel against a reference, and then its speed.
#include "diagnostics/device_check.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "compile/probe.hpp"
#include "diagnostics/comparison.hpp"
#include "diagnostics/device_cases.hpp"
#include "execute/cpu_evaluator.hpp"
#include "gpu/fast_paths.hpp"
#include "graph/operators.hpp"
#include "hal/retargeted_device.hpp"
#include "model/assembly.hpp"

namespace pumice::diagnostics {
namespace {

constexpr std::string_view kRates = "rates";

// A GEMM is measured at the largest of these sizes that should take under this long.
constexpr std::array<int64_t, 3> kGemmSizes = {256, 1024, 4096};
constexpr double kLongestGemmMs = 500;
// More than any GPU's cache holds.
constexpr uint64_t kBandwidthBytes = 512 << 20;
constexpr int64_t kBandwidthColumns = 4096;
constexpr int kTimedRuns = 3;

/// A case as a model's source, with its inputs.
class Example {
 public:
  explicit Example(const DeviceCase& given) {
    // It is built once on constants, which shows what its inputs and outputs are.
    const execute::CpuEvaluator evaluator;
    std::vector<Guard> guards;
    Builder builder(evaluator, guards);
    Operands operands(builder);
    std::vector<TensorInfo> outputs;
    for (const Value result : given.build(operands))
      outputs.push_back({fmt::format("output {}", outputs.size()), result.dtype(), std::nullopt});
    elements_ = operands.inputs();

    std::vector<TensorInfo> declared;
    for (const Literal& literal : elements_) {
      std::vector<Dimension> shape(literal.shape().begin(), literal.shape().end());
      if (given.has_open_rows && declared.empty()) shape[0] = "rows";
      declared.push_back({fmt::format("input {}", declared.size()), literal.dtype(), shape});
      inputs.push_back({declared.back().name, HostView(literal.dtype(), literal.shape(), literal.bytes())});
    }
    source_ = make_source(declared, outputs, [build = given.build](Builder& on, const std::vector<Value>& parameters) {
      Operands live(on, parameters);
      return build(live);
    });
  }

  Model load_on(const Device& device, Precision precision = Precision::kModel) const {
    return model::assemble({{"main", source_}}, {}, {.device = device, .precision = precision});
  }

  std::vector<Input> inputs;

 private:
  std::vector<Literal> elements_;  // which `inputs` borrow
  std::shared_ptr<const Source> source_;
};

// A case is an operator or two, so this is a few roundings in its type.
double tolerance_for(DType dtype) {
  if (is_half(dtype)) return dtype == DType::kF16 ? 2e-3 : 1.5e-2;
  return dtype == DType::kF64 ? 1e-12 : 2e-5;
}

void run_case(const DeviceCase& given, const Device& device, const Device& reference, std::optional<double> tolerance,
              CheckedCase& result) {
  const Example example(given);
  const Outputs expected = example.load_on(reference, Precision::kF32).run(example.inputs);
  const Model model = example.load_on(device);
  for (const auto& [name, value] : model.run(example.inputs)) {
    const Difference difference = compare(name, value.host_view(), expected.at(name).host_view(),
                                          tolerance.value_or(tolerance_for(value.dtype())));
    result.error = std::max(result.error, difference.error);
    if (!difference.is_tolerated && result.fault.empty())
      result.fault = fmt::format("{} has an error of {:.2g}: {}", name, difference.error, difference.worst);
  }
  if (result.fault.empty()) return;
  for (const NodeProfile& node : model.profile(example.inputs, 1).nodes) {
    for (const NodeProfile::Launch& launch : node.launches) result.kernels.push_back(launch.name);
  }
}

/// The milliseconds of a case's slowest step, with its inputs on the device.
double time_case(const DeviceCase& given, const Device& device) {
  Example example(given);
  for (Input& input : example.inputs) input.value = asarray(std::get<HostView>(input.value), device);
  const Profile profile = example.load_on(device).profile(example.inputs, kTimedRuns);
  return std::ranges::max(profile.nodes, {}, &NodeProfile::average_ms).average_ms;
}

MeasuredRate measure_gemm(const Device& device, DType dtype) {
  MeasuredRate rate{.name = fmt::format("{} GEMM", dtype), .unit = is_float(dtype) ? "GFLOP/s" : "GOP/s"};
  for (const int64_t size : kGemmSizes) {
    const auto operations = static_cast<double>(2 * size * size * size);
    if (!rate.size.empty() && 1e-6 * operations / rate.billions_per_second > kLongestGemmMs) break;
    const auto build = [&](Operands& operands) -> std::vector<Value> {
      const Value x = operands.input(dtype == DType::kI8 ? DType::kU8 : dtype, {size, size});
      const Value product = operands.builder.add(op::MatMul{}, {x, operands.weight(dtype, {size, size})});
      return {reduce(ScalarOp::kMax, product, {1})};  // or the GEMM would be timed writing across the bus
    };
    rate.billions_per_second = 1e-6 * operations / time_case({.build = build}, device);
    rate.size = fmt::format("{0} x {0} x {0}", size);
  }
  return rate;
}

// Sums of rows, whose result is too small for its way to the host to count.
MeasuredRate measure_bandwidth(const Device& device) {
  const Target& target = hal_of(device)->target();
  const uint64_t most = device.info().type == "software" ? kBandwidthBytes / 32 : kBandwidthBytes;
  const uint64_t bytes =
      std::bit_floor(std::min({most, device.memory_stats().budget_bytes / 8, target.max_binding_bytes}));
  const int64_t rows = std::max<int64_t>(1, static_cast<int64_t>(bytes / sizeof(float)) / kBandwidthColumns);
  const auto build = [&](Operands& operands) -> std::vector<Value> {
    return {reduce(ScalarOp::kAdd, operands.input(DType::kF32, {rows, kBandwidthColumns}), {1})};
  };
  const auto read = static_cast<double>(rows * kBandwidthColumns * sizeof(float));
  return {"Reading memory", fmt::format("{:g} MiB", read / (1 << 20)),
          1e-6 * read / time_case({.build = build}, device), "GB/s"};
}

std::string describe_architecture(const Target& target) {
  if (target.has_host_memory) return fmt::format("{} threads", target.cores);
  std::string text = fmt::format("{}, {} cores", target.architecture.name, target.cores);
  if (target.subgroup_size > 1) text += fmt::format(", subgroups of {}", target.subgroup_size);
  if (const auto shape = target.fragment) text += fmt::format(", fragments of {}x{}x{}", shape->m, shape->n, shape->k);
  return text;
}

void require_known(std::span<const std::string> families, std::span<const DeviceCase> cases) {
  std::vector<std::string_view> known;
  for (const DeviceCase& each : cases) {
    if (known.empty() || known.back() != each.family) known.emplace_back(each.family);
  }
  known.push_back(kRates);
  for (const std::string& family : families) {
    require<InputError>(std::ranges::count(known, family) > 0, "there is no family {:?}; there are {}", family,
                        fmt::join(known, ", "));
  }
}

}  // namespace

DeviceReport check_device(const Device& device, const Device& reference, const DeviceCheckOptions& options) {
  const std::vector<DeviceCase> cases = list_device_cases();
  require_known(options.families, cases);
  const std::shared_ptr<hal::Device>& hal = hal_of(device);
  DeviceReport report{.architecture = describe_architecture(hal->target()),
                      .switched_off = compile::faulty_fast_paths(device.info())};
  if (!hal->target().has_host_memory) report.fast_paths = gpu::list_fast_paths(hal->target());

  const auto attempt = [&](CheckedCase result, const std::function<void(CheckedCase&)>& run) {
    const bool is_wanted = options.families.empty() || std::ranges::count(options.families, result.family) > 0;
    if (!is_wanted || (!report.cases.empty() && hal->is_lost())) return;
    if (options.progress) options.progress(result);
    try {
      run(result);
    } catch (const Cancelled&) {
      throw;
    } catch (const Error& error) {
      result.fault = error.what();
    }
    report.cases.push_back(std::move(result));
  };
  for (const DeviceCase& given : cases) {
    Target target = hal->target();
    if (given.narrow != nullptr && !given.narrow(target)) continue;
    const Device tested = given.narrow ? Device(std::make_shared<hal::RetargetedDevice>(hal, target)) : device;
    attempt({given.family, given.name},
            [&](CheckedCase& result) { run_case(given, tested, reference, options.tolerance, result); });
  }
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kI8}) {
    attempt({std::string(kRates), fmt::format("{} GEMM", dtype)},
            [&](CheckedCase&) { report.rates.push_back(measure_gemm(device, dtype)); });
  }
  attempt({std::string(kRates), "bandwidth"}, [&](CheckedCase&) { report.rates.push_back(measure_bandwidth(device)); });
  return report;
}

}  // namespace pumice::diagnostics
