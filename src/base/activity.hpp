// What a thread is doing for the user: its name, for reports, and whether the user still wants it done.
//
// Cancelling has to reach every slow loop from the importer down to a kernel. Passing a token through all of them would
// put it in nearly every signature, so a call states it once, and the loops call `check_cancelled`.
#pragma once

#include <stop_token>
#include <string>
#include <string_view>

#include "pumice/errors.hpp"

namespace pumice {

class Cancelled : public Error {
 public:
  Cancelled() : Error("the call was cancelled") {}
};

/// Applies to its thread for as long as it lives, together with the activities around it. Not public.
class PUMICE_API Activity {
 public:
  struct Details {
    std::string_view what = {};     ///< "loading"
    std::string_view subject = {};  ///< A name from the user or a model, which is printed in quotes.
    std::stop_token stop = {};
    bool (*is_interrupted)() = nullptr;  ///< Asked very often, and from helping threads too.
  };

  explicit Activity(Details details, const Activity* outer = current());
  ~Activity();
  Activity(const Activity&) = delete;
  Activity& operator=(const Activity&) = delete;

  /// The innermost of this thread, or null. A helping thread takes it as its `outer`.
  static const Activity* current();

 private:
  friend bool can_be_cancelled();
  friend void check_cancelled();
  friend std::string describe_activity();

  Details details_;
  const Activity* outer_;
  const Activity* replaced_;
};

bool can_be_cancelled();

/// Throws Cancelled if the user has asked for that. It takes a few nanoseconds.
void check_cancelled();

/// From the inside out: weights, loading "model.onnx"
std::string describe_activity();

}  // namespace pumice
