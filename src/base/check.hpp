// Throwing errors with formatted messages.
#pragma once

#include <fmt/format.h>

#include <source_location>
#include <string_view>
#include <utility>

#include "pumice/errors.hpp"

namespace pumice {

template <typename ErrorType, typename... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw ErrorType(fmt::vformat(format.get(), fmt::make_format_args(arguments...)));
}

/// Throws `ErrorType` unless `condition` holds.
template <typename ErrorType, typename... Arguments>
void require(bool condition, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  if (!condition) fail<ErrorType, Arguments...>(format, std::forward<Arguments>(arguments)...);
}

/// Reports a fault in Pumice itself, as opposed to one in the model or the call.
[[noreturn]] void internal_error(std::string_view what, std::source_location where = std::source_location::current());

inline void ensure(bool condition, std::string_view what,
                   std::source_location where = std::source_location::current()) {
  if (!condition) internal_error(what, where);
}

}  // namespace pumice
