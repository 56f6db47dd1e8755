// What a call asks of its device: arrays are used where they lie, and a warm call is only its submits.
#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "hal/binding_table.hpp"
#include "hal/forwarding_device.hpp"
#include "turns.hpp"

namespace pumice::testing {
namespace {

struct Counts {
  int allocations = 0;
  int recordings = 0;
  int submits = 0;
  uint64_t bytes_copied = 0;
};

class CountingDevice final : public hal::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  Counts take_counts() { return std::exchange(counts_, {}); }

  std::shared_ptr<hal::Buffer> allocate(uint64_t size, hal::Memory memory) override {
    ++counts_.allocations;
    return ForwardingDevice::allocate(size, memory);
  }
  void write(const hal::BufferRange& to, std::span<const std::byte> bytes) override {
    counts_.bytes_copied += bytes.size();
    ForwardingDevice::write(to, bytes);
  }
  void read(const hal::BufferRange& from, std::span<std::byte> bytes) override {
    counts_.bytes_copied += bytes.size();
    ForwardingDevice::read(from, bytes);
  }
  std::shared_ptr<hal::CommandList> record(std::vector<hal::Command> commands) override {
    ++counts_.recordings;
    auto list = ForwardingDevice::record(commands);
    std::erase_if(commands, [](const hal::Command& command) { return !std::holds_alternative<hal::Copy>(command); });
    copies_[list.get()] = std::move(commands);
    return list;
  }
  std::shared_ptr<hal::Fence> submit(std::span<const std::shared_ptr<hal::CommandList>> lists,
                                     hal::BindingTable table) override {
    ++counts_.submits;
    for (const auto& list : lists) {
      for (const hal::Command& copy : copies_.at(list.get()))
        counts_.bytes_copied += hal::resolve(std::get<hal::Copy>(copy), table).from.size;
    }
    return ForwardingDevice::submit(lists, table);
  }

 private:
  Counts counts_;
  std::map<const hal::CommandList*, std::vector<hal::Command>> copies_;
};

class InPlace : public OnEachDriver {
 protected:
  static constexpr std::string_view kDoubling = R"(
    func.func @main(%x: tensor<1000xf32>) -> tensor<1000xf32> {
      %y = stablehlo.add %x, %x : tensor<1000xf32>
      return %y : tensor<1000xf32>
    })";

  void SetUp() override {
    OnEachDriver::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    counter = std::make_shared<CountingDevice>(hal_of(device()));
    model = load(std::as_bytes(std::span(kDoubling)), {.device = Device(counter)});
  }

  Array double_it(const Array& x, bool donate = false) const {
    return (*model)({{model->inputs()[0].name, x, donate}})[0];
  }
  Array upload_ones() const { return asarray(std::span(ones), {1000}, model->device()); }

  const std::vector<float> ones = std::vector<float>(1000, 1);
  std::shared_ptr<CountingDevice> counter;
  std::optional<Model> model;
};

TEST_P(InPlace, ACallOnDeviceArraysCopiesNoneOfThem) {
  Array x = upload_ones();
  counter->take_counts();
  for (int call = 0; call < 10; ++call) x = double_it(x);
  const Counts counts = counter->take_counts();
  EXPECT_EQ(counts.bytes_copied, 0);
  EXPECT_EQ(counts.recordings, 0);
  EXPECT_EQ(counts.submits, 10);
  EXPECT_EQ(x.to_vector<float>(), std::vector<float>(1000, 1024));
}

TEST_P(InPlace, AWarmCallThatDonatesItsArrayAllocatesNothing) {
  Array x = double_it(upload_ones(), true);
  x.wait();
  counter->take_counts();
  for (int call = 0; call < 9; ++call) {
    const Array given = std::exchange(x, double_it(x, true));
    x.wait();
    EXPECT_TRUE(given.is_donated());
    EXPECT_THROW(given.to_vector<float>(), InputError);
  }
  const Counts counts = counter->take_counts();
  EXPECT_EQ(counts.allocations + counts.recordings, 0);
  EXPECT_EQ(counts.bytes_copied, 0);
  EXPECT_EQ(x.to_vector<float>(), std::vector<float>(1000, 1024));
}

TEST_P(InPlace, ViewsOutlastADonation) {
  const Array x = upload_ones();
  const Array view = x.reshape({10, 100});
  EXPECT_EQ(double_it(x, true).to_vector<float>(), std::vector<float>(1000, 2));
  EXPECT_EQ(view.to_vector<float>(), ones);
  if (GetParam() != "cpu") return;
  const Array y = upload_ones();
  const HostView exposed = y.host_view();
  double_it(y, true);
  EXPECT_TRUE(std::ranges::equal(exposed.bytes, std::as_bytes(std::span(ones))));
}

INSTANTIATE_TEST_SUITE_P(Drivers, InPlace, drivers());

}  // namespace
}  // namespace pumice::testing
