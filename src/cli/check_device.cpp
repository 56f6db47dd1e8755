// `pumice check` with no model, which tests the device itself.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/check.hpp"
#include "base/system.hpp"
#include "cli/commands.hpp"
#include "cli/text.hpp"
#include "diagnostics/device_check.hpp"

namespace pumice::cli {
namespace {

using diagnostics::CheckedCase;
using diagnostics::DeviceReport;

// Spaces wipe the old text on any terminal, even one that knows no escape sequence.
void show_line(std::string_view text) { fmt::print(stderr, "\r{:79.79}\r", text); }

// If a driver crashes, this line is left to say where.
void show_case(const CheckedCase& next) { show_line(fmt::format("Checking {}: {}", next.family, next.name)); }

bool is_right(const CheckedCase& checked) { return checked.fault.empty(); }

std::string report_as_json(const DeviceReport& report, const DeviceInfo& device, const DeviceInfo& reference,
                           bool agrees) {
  using Json = nlohmann::ordered_json;
  const auto identify = [](const DeviceInfo& info) -> Json {
    return {{"uri", info.uri},
            {"name", info.name},
            {"type", info.type},
            {"vendor", info.vendor},
            {"memory_bytes", info.memory_bytes},
            {"driver_version", info.driver_version}};
  };
  Json cases = Json::array();
  for (const CheckedCase& checked : report.cases) {
    cases.push_back({{"family", checked.family},
                     {"name", checked.name},
                     {"agrees", is_right(checked)},
                     {"error", std::isinf(checked.error) ? Json("Infinity") : Json(checked.error)},
                     {"fault", checked.fault},
                     {"kernels", checked.kernels}});
  }
  Json rates = Json::array();
  for (const auto& [name, size, rate, unit] : report.rates)
    rates.push_back({{"name", name}, {"size", size}, {"rate", rate}, {"unit", unit}});
  const Json whole = {{"version", PUMICE_VERSION},
                      {"device", identify(device)},
                      {"reference", identify(reference)},
                      {"architecture", report.architecture},
                      {"fast_paths", report.fast_paths},
                      {"switched_off", report.switched_off},
                      {"cases", cases},
                      {"rates", rates},
                      {"compared", device.uri != reference.uri},
                      {"agrees", agrees}};
  return whole.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string report_as_text(const DeviceReport& report, const DeviceInfo& device, const DeviceInfo& reference) {
  Rows rows = {
      {"Pumice", PUMICE_VERSION},
      {"Device", fmt::format("{} ({}), {}, {}", device.uri, device.name, device.type, byte_size(device.memory_bytes))},
      {"Driver", fmt::format("{} {}", device.vendor, device.driver_version)},
      {"Architecture", report.architecture},
      {"Reference", fmt::format("{} ({})", reference.uri, reference.name)}};
  if (!report.fast_paths.empty()) rows.push_back({"Fast paths", fmt::to_string(fmt::join(report.fast_paths, ", "))});
  if (!report.switched_off.empty())
    rows.push_back({"Switched off", fmt::to_string(fmt::join(report.switched_off, ", "))});
  for (const auto& [name, size, rate, unit] : report.rates)
    rows.push_back({name, fmt::format("{:.{}f} {}, at {}", rate, rate < 100 ? 1 : 0, unit, size)});

  Rows families = {{"Family", "Cases", "Failed"}};
  std::string faults;
  for (auto first = report.cases.begin(); first != report.cases.end();) {
    const auto end =
        std::find_if(first, report.cases.end(), [&](const auto& next) { return next.family != first->family; });
    families.push_back(
        {first->family, fmt::to_string(end - first), fmt::to_string(std::count_if(first, end, std::not_fn(is_right)))});
    first = end;
  }
  for (const CheckedCase& checked : report.cases) {
    if (is_right(checked)) continue;
    faults += fmt::format("\n{}, {}: {}\n", checked.family, checked.name, printable(checked.fault));
    if (!checked.kernels.empty()) faults += fmt::format("  Kernels: {}\n", fmt::join(checked.kernels, "; "));
  }
  const std::string summary = device.uri != reference.uri
                                  ? table(families, "<>>")
                                  : "This compared nothing, since the device is also the reference.\n";
  return fmt::format("{}\n{}{}", table(rows), summary, faults);
}

}  // namespace

void check_device(const Arguments& arguments) {
  const Device device = open_device(arguments);
  const Device reference = get_device(arguments.reference);
  const bool shows_progress = os::is_terminal(stderr);
  const DeviceReport report = diagnostics::check_device(
      device, reference, {arguments.families, arguments.tolerance, shows_progress ? show_case : nullptr});
  if (shows_progress) show_line("");

  const auto failed = std::ranges::count_if(report.cases, std::not_fn(is_right));
  const bool agrees = failed == 0 && report.switched_off.empty();
  fmt::print("{}", arguments.json ? report_as_json(report, device.info(), reference.info(), agrees)
                                  : report_as_text(report, device.info(), reference.info()));
  std::fflush(stdout);
  require<Error>(failed == 0, "{} of {} cases fail on {}", failed, report.cases.size(), device.info().uri);
  require<Error>(agrees, "{} is right only because these fast paths are switched off: {}", device.info().uri,
                 fmt::join(report.switched_off, ", "));
}

}  // namespace pumice::cli
