pumice_layer(cpu pumice_plan pumice_hal third_party::highway)
# Nothing here reads errno, and a multiply and add fuse only where the code says so.
target_compile_options(pumice_cpu PRIVATE $<$<BOOL:${PUMICE_QUICK_BUILD}>:-O2> -fno-math-errno -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64 AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # On Arm, g++ moves loads up before it allocates registers, and then spills the sums of a GEMM's tile.
  target_compile_options(pumice_cpu PRIVATE -fno-schedule-insns)
endif()
if(PUMICE_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # The frames that g++ moves to the heap, to catch a use after return, are not aligned for AVX-512.
  set_source_files_properties(simd/simd.cpp PROPERTIES COMPILE_OPTIONS --param=asan-use-after-return=0
                                                       SKIP_PRECOMPILE_HEADERS ON)
endif()
