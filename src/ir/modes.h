// The ambient settings that change what an operation does or which branch a model takes.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <optional>
#include <string>

namespace polytrace::ir {

// The devices whose tensors can be taped, since their autocast state is tracked.
inline constexpr std::array kDeviceTypes{c10::kCPU, c10::kCUDA, c10::kXPU, c10::kMPS};

// Made of single bytes, so that it can be appended to a key as it is.
struct Modes {
  bool grad = false;
  bool inference = false;
  std::array<bool, kDeviceTypes.size()> autocast{};
  std::array<c10::ScalarType, kDeviceTypes.size()> autocast_dtype{};
  c10::ScalarType default_dtype{};
  std::array<bool, 8> backends{};  // attention's kernels, oneDNN and cuDNN
  std::array<int8_t, 8> attention_order{};
  bool deterministic = false;
  c10::DeviceIndex device = 0;  // the current one, which "cuda" without an index means

  static Modes current();
  bool operator==(const Modes&) const = default;

  // The settings that differ from `base`, in words.
  std::string difference_from(const Modes& base) const;
};

// Asking for the current device would start its runtime, so modes include it only once a tensor on
// such a device has been noted.
void note_device(c10::Device device);

// Puts `modes` in force until destroyed.
class ModeScope {
 public:
  explicit ModeScope(const Modes& modes);
  ~ModeScope();
  ModeScope(const ModeScope&) = delete;
  ModeScope& operator=(const ModeScope&) = delete;

 private:
  Modes outer_;
  bool outer_autocast_cache_;
  std::optional<c10::InferenceMode> inference_;
};

// Names a tracer, transform or dispatch mode of someone else's that is active on this thread.
std::optional<std::string> foreign_mode();

}  // namespace polytrace::ir
