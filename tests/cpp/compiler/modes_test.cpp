#include <c10/core/impl/FakeGuardImpl.h>

#include "tests/cpp/compiler/support.h"

namespace polytrace::testing {
namespace {

TEST(Modes, HoldTheCurrentDeviceOnceOneIsInUse) {
  using Devices = c10::impl::FakeGuardImpl<c10::kXPU>;
  static const Devices devices;
  static const c10::impl::DeviceGuardImplRegistrar registrar(c10::kXPU, &devices);
  const ir::Modes first = ir::Modes::current();
  Devices::setDeviceIndex(1);
  EXPECT_EQ(ir::Modes::current(), first);

  ir::note_device({c10::kXPU, 1});
  const ir::Modes second = ir::Modes::current();
  EXPECT_EQ(second.difference_from(first), "device=1");
  Devices::setDeviceIndex(0);
  {
    const ir::ModeScope scope(second);
    EXPECT_EQ(Devices::getDeviceIndex(), 1);
  }
  EXPECT_EQ(ir::Modes::current(), first);
}

}  // namespace
}  // namespace polytrace::testing
