// The part of OpenCL 1.2 that Pumice calls, looked up at run time.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <memory>
#include <type_traits>

#include "base/shared_library.hpp"
#include "hal/process_gate.hpp"

namespace pumice::hal::opencl {

/// The ICD loader and its functions. Making one throws std::runtime_error if a function is missing.
struct Api {
  SharedLibrary loader;

#define PUMICE_FUNCTION(member, name) decltype(&name) member = loader.function<decltype(&name)>(#name)
  PUMICE_FUNCTION(get_platforms, clGetPlatformIDs);
  PUMICE_FUNCTION(get_devices, clGetDeviceIDs);
  PUMICE_FUNCTION(get_device_info, clGetDeviceInfo);
  PUMICE_FUNCTION(get_extension_function, clGetExtensionFunctionAddressForPlatform);
  PUMICE_FUNCTION(create_context, clCreateContext);
  PUMICE_FUNCTION(release_context, clReleaseContext);

  PUMICE_FUNCTION(create_queue, clCreateCommandQueue);
  PUMICE_FUNCTION(release_queue, clReleaseCommandQueue);
  PUMICE_FUNCTION(flush, clFlush);
  PUMICE_FUNCTION(finish, clFinish);
  PUMICE_FUNCTION(enqueue_marker, clEnqueueMarkerWithWaitList);
  PUMICE_FUNCTION(wait_for_events, clWaitForEvents);
  PUMICE_FUNCTION(get_event_info, clGetEventInfo);
  PUMICE_FUNCTION(get_event_time, clGetEventProfilingInfo);
  PUMICE_FUNCTION(release_event, clReleaseEvent);

  PUMICE_FUNCTION(create_buffer, clCreateBuffer);
  PUMICE_FUNCTION(release_buffer, clReleaseMemObject);
  PUMICE_FUNCTION(enqueue_map, clEnqueueMapBuffer);
  PUMICE_FUNCTION(enqueue_unmap, clEnqueueUnmapMemObject);
  PUMICE_FUNCTION(enqueue_read, clEnqueueReadBuffer);
  PUMICE_FUNCTION(enqueue_write, clEnqueueWriteBuffer);
  PUMICE_FUNCTION(enqueue_copy, clEnqueueCopyBuffer);

  PUMICE_FUNCTION(create_program, clCreateProgramWithSource);
  PUMICE_FUNCTION(load_program, clCreateProgramWithBinary);
  PUMICE_FUNCTION(get_program_info, clGetProgramInfo);
  PUMICE_FUNCTION(build_program, clBuildProgram);
  PUMICE_FUNCTION(get_build_info, clGetProgramBuildInfo);
  PUMICE_FUNCTION(release_program, clReleaseProgram);
  PUMICE_FUNCTION(create_kernel, clCreateKernel);
  PUMICE_FUNCTION(get_group_info, clGetKernelWorkGroupInfo);
  PUMICE_FUNCTION(set_argument, clSetKernelArg);
  PUMICE_FUNCTION(enqueue_kernel, clEnqueueNDRangeKernel);
  PUMICE_FUNCTION(release_kernel, clReleaseKernel);
#undef PUMICE_FUNCTION
};

/// clGetKernelSubGroupInfo, of cl_khr_subgroups.
using GetSubgroupInfo = cl_int(CL_API_CALL*)(cl_kernel, cl_device_id, cl_uint name, size_t input_size,
                                             const void* input, size_t capacity, void* value, size_t* size);

template <typename Handle>
struct Release {
  cl_int(CL_API_CALL* function)(Handle) = nullptr;

  void operator()(Handle handle) const {
    if (const DriverRelease release; release) function(handle);
  }
};

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<Handle>>;

}  // namespace pumice::hal::opencl
