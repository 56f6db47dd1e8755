// How much work a step is at given sizes, for reports and to size submits.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "plan/backend.hpp"

namespace pumice::plan {

struct Work {
  double operations = 0;    ///< Arithmetic, with a multiply-add as two. Masked-out and padded terms count.
  uint64_t bytes_read = 0;  ///< Each element once, however often it is used.
  uint64_t bytes_written = 0;
};

Work measure_work(const Plan& plan, const Step& step, std::span<const int64_t> symbols);

/// About how much work the step's launch with these bindings is at the top of the capacity, as a count of arithmetic
/// operations that takes as long.
double estimate_operations(const Step& step, std::span<const TensorId> bindings, Capacity capacity);

/// "matmul", "rows", "map"
std::string_view kind_of(const Step& step);

/// "matmul f16[1,128,768] f16[1,768,3072] -> [128,3072]"
std::string describe_work(const Plan& plan, const Step& step, std::span<const int64_t> symbols);

}  // namespace pumice::plan
