// Each thing that a model asks of its device fails in turn. The result is an error or a right answer, and never a leak.
#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "hal/forwarding_device.hpp"
#include "turns.hpp"

namespace pumice::testing {
namespace {

enum class DeviceCall : uint8_t { kAllocate, kBuild, kRecord, kSubmit, kTransfer };
enum class Fault : uint8_t { kOutOfMemory, kLost, kRejected };

class FaultyDevice final : public hal::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  /// Lets `skipped` calls of the kind pass, and fails the next.
  void plant(DeviceCall call, int skipped, Fault fault) {
    call_ = call;
    countdown_ = skipped;
    fault_ = fault;
  }
  bool has_struck() const { return countdown_ < 0; }

  bool is_lost() const override { return fault_ == Fault::kLost && has_struck(); }
  std::shared_ptr<hal::Buffer> allocate(uint64_t size, hal::Memory memory) override {
    pass(DeviceCall::kAllocate);
    return ForwardingDevice::allocate(size, memory);
  }
  void write(const hal::BufferRange& to, std::span<const std::byte> bytes) override {
    pass(DeviceCall::kTransfer);
    ForwardingDevice::write(to, bytes);
  }
  void read(const hal::BufferRange& from, std::span<std::byte> bytes) override {
    pass(DeviceCall::kTransfer);
    ForwardingDevice::read(from, bytes);
  }
  std::shared_ptr<hal::CommandList> record(std::vector<hal::Command> commands) override {
    pass(DeviceCall::kRecord);
    return ForwardingDevice::record(std::move(commands));
  }
  std::shared_ptr<hal::Fence> submit(std::span<const std::shared_ptr<hal::CommandList>> lists,
                                     hal::BindingTable table) override {
    pass(DeviceCall::kSubmit);
    return ForwardingDevice::submit(lists, table);
  }

  /// Keeps the shaders, since the same few are asked for hundreds of times.
  std::shared_ptr<hal::Program> build(ProgramSource source) override {
    pass(DeviceCall::kBuild);
    std::string code;
    if (const auto* kernel = std::get_if<OpenClKernel>(&source.code)) code = kernel->text;
    if (const auto* kernel = std::get_if<SpirvKernel>(&source.code))
      code.assign(reinterpret_cast<const char*>(kernel->words.data()), kernel->words.size() * sizeof(uint32_t));
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<hal::Program>& program = programs_[code];
    if (!program || code.empty()) program = ForwardingDevice::build(std::move(source));
    return program;
  }

 private:
  void pass(DeviceCall call) {
    const bool strikes = call == call_ && countdown_-- == 0;
    if (is_lost()) throw DeviceError(DeviceError::Reason::kLost, "planted");
    if (strikes && fault_ == Fault::kRejected) throw UnsupportedError("planted");
    if (strikes) throw DeviceError(DeviceError::Reason::kOutOfMemory, "planted");
  }

  DeviceCall call_ = DeviceCall::kAllocate;
  Fault fault_ = Fault::kOutOfMemory;
  std::atomic<int> countdown_ = 0;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<hal::Program>> programs_;
};

/// Something that a user does with a model, and may do again if it fails.
using Step = std::function<void(std::optional<Model>& model, const Device& device)>;

class Faults : public OnEachDriver {
 protected:
  void fail_each_call_in_turn(const std::vector<Step>& steps) {
    const auto faulty = std::make_shared<FaultyDevice>(hal_of(device()));
    for (const DeviceCall call :
         {DeviceCall::kAllocate, DeviceCall::kBuild, DeviceCall::kRecord, DeviceCall::kSubmit, DeviceCall::kTransfer}) {
      for (const Fault fault : {Fault::kOutOfMemory, Fault::kLost, Fault::kRejected}) {
        if (fault == Fault::kRejected && (call != DeviceCall::kBuild || GetParam() == "cpu")) continue;
        int skipped = 0;
        do {
          SCOPED_TRACE(::testing::Message() << "call " << static_cast<int>(call) << ", fault "
                                            << static_cast<int>(fault) << ", after " << skipped);
          faulty->plant(call, skipped++, fault);
          take_steps(steps, Device(faulty));
          hal_of(device())->submit({})->wait();  // work in flight still owns its buffers
          ASSERT_EQ(device().memory_stats().live_buffers, 0);
        } while (faulty->has_struck());
        EXPECT_GT(skipped, 1) << "the model made no call of kind " << static_cast<int>(call);
        faults_ += skipped - 1;
      }
    }
    RecordProperty("faults", faults_);
  }

 private:
  /// A step that runs out of memory must work the second time, and on a lost device must fail again.
  static void take_steps(const std::vector<Step>& steps, const Device& device) {
    std::optional<Model> model;
    for (const Step& step : steps) {
      try {
        step(model, device);
      } catch (const UnsupportedError& error) {  // a kernel that has no plainer variant
        EXPECT_TRUE(std::string_view(error.what()).ends_with("the driver rejected its kernel")) << error.what();
        return;
      } catch (const DeviceError& error) {
        ASSERT_STREQ(error.what(), "planted");
        if (error.reason() == DeviceError::Reason::kLost) {
          EXPECT_THROW(step(model, device), DeviceError);
          return;
        }
        step(model, device);
      }
    }
  }

  int faults_ = 0;
};

TEST_P(Faults, AStatelessModelGivesAnErrorOrTheRightAnswer) {
  const auto run = [](int64_t rows, Way way) {
    return [=](const std::optional<Model>& model, const Device&) { check_turns(model.value(), rows, 2, way); };
  };
  fail_each_call_in_turn({[](std::optional<Model>& model, const Device& on) { model = load_turns({.device = on}); },
                          run(5, Way::kWaiting), run(5, Way::kThroughArrays), run(20, Way::kWaiting)});
}

TEST_P(Faults, ACallThatFailsLeavesACacheAsItWas) {
  const auto append = [](int64_t rows, float total) {
    return [=](const std::optional<Model>& model, const Device&) {
      const std::vector<float> ones(rows, 1);
      const Outputs outputs = model.value().run({{"x", HostView(std::span(ones), {rows, 1})}});
      float result = 0;  // read in place, so that the step cannot fail once the state has moved on
      std::memcpy(&result, outputs[0].host_view().bytes.data(), sizeof(result));
      EXPECT_EQ(result, total);
    };
  };
  const auto load_history = [](std::optional<Model>& model, const Device& on) {
    model = load(PUMICE_TEST_MODELS "/history.onnx", {.device = on, .state = {{"present", "past"}}});
  };
  const auto clone = [](std::optional<Model>& model, const Device&) { model = model.value().clone(); };
  const auto read = [](const std::optional<Model>& model, const Device&) {
    EXPECT_EQ(model.value().state("past").to_vector<float>(), std::vector<float>(304, 1));
  };
  // The third call outgrows the cache's first buffer.
  fail_each_call_in_turn({load_history, append(2, 2), append(1, 3), append(300, 303), clone, append(1, 304), read});
}

INSTANTIATE_TEST_SUITE_P(Drivers, Faults, drivers());

}  // namespace
}  // namespace pumice::testing
