// The compiled part of the Vulkan Memory Allocator.
#define VMA_IMPLEMENTATION
#include "hal/vulkan/vma.hpp"
