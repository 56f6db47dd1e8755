// Where a model's time goes, by the device's own clock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "pumice/device.hpp"

namespace pumice {

/// A node of the source model, with all that was fused into it. Figures are for one run, over all its calls in that.
struct NodeProfile {
  struct Launch {
    std::string name;  ///< It says how the kernel is configured.
    double average_ms = 0;
  };

  std::string name;
  std::string type;  ///< The source model's operator.
  std::string work;  ///< The operation and its sizes.
  std::vector<Launch> launches;
  double first_ms = 0;
  double average_ms = 0;
  double times_called = 0;
  uint64_t memory_bytes = 0;  ///< Of its results.
  double operations = 0;      ///< Arithmetic, with a multiply-add as two.
  double bytes_moved = 0;     ///< Read and written, each element once.
};

struct PUMICE_API Profile {
  struct Event {
    size_t node = 0;
    size_t launch = 0;
    double milliseconds = 0;
  };

  DeviceInfo device;
  std::vector<NodeProfile> nodes;  ///< In the order that they first ran.
  std::vector<double> runs_ms;     ///< For each run, the sum of its kernels' times.
  std::vector<Event> last_run;     ///< Its launches in order, up to a million.

  /// Tables for people. Those of the costliest nodes have `top` rows.
  std::string to_text(size_t top = 10) const;
  /// A row for each node.
  std::string to_csv() const;
  std::string to_json() const;
  /// The last run in the Trace Event format, which Perfetto opens.
  std::string to_trace() const;
};

}  // namespace pumice
