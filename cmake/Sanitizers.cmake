# Builds everything for `-fsanitize=`, as `./dev sanitize` and `./dev fuzz` ask.
set(PUMICE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PUMICE_SANITIZE)
  # Line tables are enough for a report, and the C++ library's own checks see overruns that stay inside an allocation.
  add_compile_options(-fsanitize=${PUMICE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${PUMICE_SANITIZE})
endif()
