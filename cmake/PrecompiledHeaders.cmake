# Most of a source file's build time goes on the same few library headers, so those are compiled once.
option(PUMICE_PRECOMPILE_HEADERS "Precompile the library headers that most files include" ON)

set(common_headers
    algorithm array atomic bit chrono cmath condition_variable cstring filesystem functional map memory mutex numeric
    optional set span stop_token string unordered_map variant vector fmt/format.h fmt/ranges.h)
list(TRANSFORM common_headers REPLACE "(.+)" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>")

# Targets that name the same `group` share one compiled header, and must be built with the same options: a file with an
# optimisation level of its own needs SKIP_PRECOMPILE_HEADERS, or g++ 12 may crash on it.
function(pumice_precompile target group)
  if(NOT PUMICE_PRECOMPILE_HEADERS)
    return()
  endif()
  get_property(first GLOBAL PROPERTY pumice_precompiled_${group})
  if(first)
    target_precompile_headers(${target} REUSE_FROM ${first})
  else()
    target_precompile_headers(${target} PRIVATE ${common_headers} ${ARGN})
    set_property(GLOBAL PROPERTY pumice_precompiled_${group} ${target})
  endif()
endfunction()
