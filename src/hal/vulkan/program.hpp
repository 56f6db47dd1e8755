// Compute pipelines, built from SPIR-V.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "hal/hal.hpp"
#include "hal/vulkan/context.hpp"

namespace pumice::hal::vulkan {

/// Programs share nothing, so any number can be built at once.
class Program final : public hal::Program {
 public:
  Program(std::shared_ptr<Context> context, std::string name, const SpirvKernel& kernel,
          const std::optional<std::vector<std::byte>>& binary, bool is_twin = false);

  /// The program of `dispatch`, which must belong to `context`. If the dispatch starts inside its grid, that is a
  /// twin which takes its first workgroup as push constants. It is built when first needed, so no other dispatch pays.
  static Program& of(const Dispatch& dispatch, const Context& context);

  std::vector<std::byte> take_binary() override { return std::move(binary_); }
  ProgramStatistics statistics() const override { return statistics_; }

  const std::string& name() const { return name_; }
  size_t bindings() const { return bindings_; }
  VkDescriptorSetLayout set_layout() const { return set_layout_.get(); }
  VkPipelineLayout layout() const { return layout_.get(); }
  VkPipeline pipeline() const { return pipeline_.get(); }

  /// Whether a submit that launches it has finished. Until then, a software driver may have compiling left to do.
  bool has_run() const { return has_run_; }
  void note_run() { has_run_ = true; }

 private:
  Program& twin();
  void create_layouts(bool is_twin);
  void create_pipeline(const SpirvKernel& kernel, VkPipelineCache cache);
  void create_cached_pipeline(const SpirvKernel& kernel, std::span<const std::byte> binary);
  void read_statistics();
  void check_build(VkResult result) const;

  std::shared_ptr<Context> context_;
  std::string name_;
  size_t bindings_;
  Owned<VkDescriptorSetLayout> set_layout_;
  Owned<VkPipelineLayout> layout_;
  Owned<VkPipeline> pipeline_;
  std::vector<std::byte> binary_;
  bool captures_statistics_ = false;
  ProgramStatistics statistics_;
  std::atomic<bool> has_run_ = false;
  SpirvKernel kernel_;  // for the twin
  std::mutex twin_mutex_;
  std::unique_ptr<Program> twin_;
};

}  // namespace pumice::hal::vulkan
