// Calling a function of the host's in the middle of a plan.
#pragma once

#include "execute/table_layout.hpp"

namespace pumice::execute {

/// Reads the operands from their signals, which must have been waited for, and writes the results to theirs.
void run_callback(const plan::Stage::Callback& callback, const TableLayout& layout, hal::BindingTable table,
                  std::span<const int64_t> symbols);

}  // namespace pumice::execute
