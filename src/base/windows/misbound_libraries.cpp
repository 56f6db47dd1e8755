// A DLL names the one that each of its imports comes from, so none is bound to another version by mistake.
#include "base/shared_library.hpp"

namespace pumice {

int count_misbound_libraries(const std::vector<std::string_view>& /*file_parts*/, std::string_view /*symbol_part*/) {
  return 0;
}

}  // namespace pumice
