// A line on the terminal that says what a long wait is for.
#pragma once

#include <cstddef>
#include <string_view>
#include <thread>

namespace pumice::cli {

/// While it lives, standard error shows `task`, the compiler's phase and the time so far, if that is a terminal and
/// the wait has become long. The line is then wiped. Only one may live at a time.
class Progress {
 public:
  explicit Progress(std::string_view task);

  static void note_phase(std::string_view phase);
  /// Adds to the line how far tuning is.
  static void count_tuned(size_t done, size_t total);
  /// Prints whole lines to standard error, above the line of progress if there is one. Any thread may call it.
  static void print(std::string_view lines);

 private:
  std::jthread ticker_;
};

}  // namespace pumice::cli
