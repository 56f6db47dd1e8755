// Throwing errors with formatted messages.
#include "base/check.hpp"

namespace pumice {

void internal_error(std::string_view what, std::source_location where) {
  const std::string_view path = where.file_name();
  fail<Error>("internal error in Pumice ({}:{}): {}", path.substr(path.rfind('/') + 1), where.line(), what);
}

}  // namespace pumice
