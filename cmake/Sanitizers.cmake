# Builds everything for `-fsanitize=`, as `./dev sanitize` and `./dev fuzz` ask.
set(PUMICE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PUMICE_SANITIZE)
  # -Og and line tables alone are the quickest to build. The C++ library's checks see overruns inside an allocation.
  add_compile_options(-fsanitize=${PUMICE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -Og -g1 -w)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${PUMICE_SANITIZE})
endif()
