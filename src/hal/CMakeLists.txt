pumice_layer(hal pumice_base third_party::vulkan third_party::spirv third_party::vma third_party::opencl)
