// A device that passes every call on to another, as the base of those that watch or change a few.
#pragma once

#include <utility>

#include "hal/hal.hpp"

namespace pumice::hal {

class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(std::shared_ptr<Device> inner) : inner_(std::move(inner)) {}

  const DeviceInfo& info() const override { return inner_->info(); }
  const Target& target() const override { return inner_->target(); }
  bool is_lost() const override { return inner_->is_lost(); }
  std::shared_ptr<Buffer> allocate(uint64_t size, Memory memory) override { return inner_->allocate(size, memory); }
  std::shared_ptr<Buffer> borrow(std::span<const std::byte> bytes) override { return inner_->borrow(bytes); }
  MemoryStats memory_stats() const override { return inner_->memory_stats(); }
  void reset_peak() override { inner_->reset_peak(); }
  void trim() override { inner_->trim(); }
  void write(const BufferRange& to, std::span<const std::byte> bytes) override { inner_->write(to, bytes); }
  void read(const BufferRange& from, std::span<std::byte> bytes) override { inner_->read(from, bytes); }
  std::shared_ptr<Program> build(ProgramSource source) override { return inner_->build(std::move(source)); }
  std::shared_ptr<CommandList> record(std::vector<Command> commands) override {
    return inner_->record(std::move(commands));
  }
  std::shared_ptr<Fence> submit(std::span<const std::shared_ptr<CommandList>> lists, BindingTable table) override {
    return inner_->submit(lists, table);
  }
  std::vector<double> time_dispatches(const std::vector<Command>& commands) override {
    return inner_->time_dispatches(commands);
  }

 private:
  std::shared_ptr<Device> inner_;
};

}  // namespace pumice::hal
