// Where each system keeps the libraries through which GPU drivers are reached.
#include "hal/loaders.hpp"

#include <optional>
#include <stdexcept>

namespace pumice::hal {

std::vector<std::string> vulkan_loaders(os::System system) {
  if (std::string chosen = os::environment_variable("PUMICE_VULKAN_LOADER"); !chosen.empty()) return {chosen};
  if (system == os::System::kWindows) return {"vulkan-1.dll"};
  if (system == os::System::kLinux) return {"libvulkan.so.1"};

  // macOS has no Vulkan of its own. These are the program's own folders, Homebrew's, and that of the SDK's installer.
  // A bare name would also be looked for in the current folder.
  std::vector<std::string> folders = {"@rpath", "/opt/homebrew/lib", "/usr/local/lib"};
  if (const std::string sdk = os::environment_variable("VULKAN_SDK"); !sdk.empty())
    folders.insert(folders.begin(), sdk + "/lib");
  std::vector<std::string> files;
  for (const char* name : {"/libvulkan.1.dylib", "/libMoltenVK.dylib"}) {  // MoltenVK also works with no loader
    for (const std::string& folder : folders) files.push_back(folder + name);
  }
  return files;
}

std::vector<std::string> opencl_loaders(os::System system) {
  if (std::string chosen = os::environment_variable("PUMICE_OPENCL_LOADER"); !chosen.empty()) return {chosen};
  if (system == os::System::kMacos) return {"/System/Library/Frameworks/OpenCL.framework/OpenCL"};
  return {system == os::System::kWindows ? "OpenCL.dll" : "libOpenCL.so.1"};
}

SharedLibrary open_first(const std::vector<std::string>& files) {
  std::optional<std::string> reason;
  for (const std::string& file : files) {
    try {
      return SharedLibrary(file);
    } catch (const std::runtime_error& error) {
      reason = reason.value_or(error.what());
    }
  }
  throw std::runtime_error(reason.value_or("no file is named"));
}

}  // namespace pumice::hal
