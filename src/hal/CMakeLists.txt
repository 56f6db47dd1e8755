pumice_layer(hal pumice_base third_party::vulkan third_party::vma third_party::opencl)
