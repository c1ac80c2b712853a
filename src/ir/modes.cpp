#include "ir/modes.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <atomic>

namespace polytrace::ir {
namespace {

struct Backend {
  const char* name;
  bool (at::Context::*enabled)() const;
  void (at::Context::*enable)(bool);
};

constexpr std::array<Backend, std::tuple_size_v<decltype(Modes::backends)>> kBackends{{
    {"flash_attention", &at::Context::userEnabledFlashSDP, &at::Context::setSDPUseFlash},
    {"efficient_attention", &at::Context::userEnabledMemEfficientSDP,
     &at::Context::setSDPUseMemEfficient},
    {"math_attention", &at::Context::userEnabledMathSDP, &at::Context::setSDPUseMath},
    {"cudnn_attention", &at::Context::userEnabledCuDNNSDP, &at::Context::setSDPUseCuDNN},
    {"overrideable_attention", &at::Context::userEnabledOverrideableSDP,
     &at::Context::setSDPUseOverrideable},
    {"reduced_precision_attention", &at::Context::allowFP16BF16ReductionMathSDP,
     &at::Context::setAllowFP16BF16ReductionMathSDP},
    {"mkldnn", &at::Context::userEnabledMkldnn, &at::Context::setUserEnabledMkldnn},
    {"cudnn", &at::Context::userEnabledCuDNN, &at::Context::setUserEnabledCuDNN},
}};

std::atomic<const c10::impl::DeviceGuardImplInterface*> accelerator = nullptr;

// Process-wide settings are written only when they differ, as the model itself would.
void enforce(const Modes& modes) {
  const Modes now = Modes::current();
  at::Context& context = at::globalContext();
  c10::GradMode::set_enabled(modes.grad);
  for (size_t i = 0; i < kDeviceTypes.size(); ++i) {
    at::autocast::set_autocast_enabled(kDeviceTypes[i], modes.autocast[i]);
    at::autocast::set_autocast_dtype(kDeviceTypes[i], modes.autocast_dtype[i]);
  }
  for (size_t i = 0; i < kBackends.size(); ++i) {
    if (now.backends[i] != modes.backends[i]) (context.*kBackends[i].enable)(modes.backends[i]);
  }
  if (now.default_dtype != modes.default_dtype) {
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(modes.default_dtype));
  }
  if (now.attention_order != modes.attention_order) {
    const auto order = modes.attention_order.begin();
    context.setSDPPriorityOrder({order, order + context.sDPPriorityOrder().size()});
  }
  if (now.device != modes.device)
    accelerator.load()->setDevice({accelerator.load()->type(), modes.device});
  if (now.deterministic != modes.deterministic) {
    context.setDeterministicAlgorithms(modes.deterministic,
                                       context.deterministicAlgorithmsWarnOnly());
  }
}

}  // namespace

void note_device(c10::Device device) {
  if (device.is_cpu()) return;
  // A forked child may not use its parent's devices.
  [[maybe_unused]] static const int once =
      pthread_atfork(nullptr, nullptr, [] { accelerator = nullptr; });
  accelerator = c10::impl::getDeviceGuardImpl(device.type());
}

Modes Modes::current() {
  at::Context& context = at::globalContext();
  Modes modes;
  modes.grad = c10::GradMode::is_enabled();
  modes.inference = c10::InferenceMode::is_enabled();
  for (size_t i = 0; i < kDeviceTypes.size(); ++i) {
    modes.autocast[i] = at::autocast::is_autocast_enabled(kDeviceTypes[i]);
    modes.autocast_dtype[i] = at::autocast::get_autocast_dtype(kDeviceTypes[i]);
  }
  modes.default_dtype = c10::get_default_dtype_as_scalartype();
  for (size_t i = 0; i < kBackends.size(); ++i)
    modes.backends[i] = (context.*kBackends[i].enabled)();
  const auto order = context.sDPPriorityOrder();
  static_assert(std::tuple_size_v<decltype(order)> <= std::tuple_size_v<decltype(attention_order)>);
  for (size_t i = 0; i < order.size(); ++i)
    modes.attention_order[i] = static_cast<int8_t>(order[i]);
  modes.deterministic = context.deterministicAlgorithms();
  if (const auto* devices = accelerator.load()) modes.device = devices->getDevice().index();
  return modes;
}

std::string Modes::difference_from(const Modes& base) const {
  std::string text;
  const auto note = [&](bool differs, std::string_view name, const auto& value) {
    if (differs) text += c10::str(text.empty() ? "" : " ", name, "=", value);
  };
  note(grad != base.grad, "grad", grad);
  note(inference != base.inference, "inference", inference);
  for (size_t i = 0; i < kDeviceTypes.size(); ++i) {
    note(autocast[i] != base.autocast[i] || autocast_dtype[i] != base.autocast_dtype[i],
         c10::str("autocast_", kDeviceTypes[i]),
         autocast[i] ? c10::toString(autocast_dtype[i]) : "off");
  }
  note(default_dtype != base.default_dtype, "default_dtype", default_dtype);
  for (size_t i = 0; i < kBackends.size(); ++i) {
    note(backends[i] != base.backends[i], kBackends[i].name, backends[i]);
  }
  note(attention_order != base.attention_order, "first_attention", int{attention_order[0]});
  note(deterministic != base.deterministic, "deterministic", deterministic);
  note(device != base.device, "device", int{device});
  return text;
}

ModeScope::ModeScope(const Modes& modes)
    : outer_(Modes::current()), outer_autocast_cache_(at::autocast::is_autocast_cache_enabled()) {
  if (modes.inference != outer_.inference) inference_.emplace(modes.inference);
  // Leaving an autocast block empties its cache of cast weights, which a replay would not.
  if (modes.autocast != outer_.autocast || modes.autocast_dtype != outer_.autocast_dtype) {
    at::autocast::set_autocast_cache_enabled(false);
  }
  enforce(modes);
}

ModeScope::~ModeScope() {
  inference_.reset();
  at::autocast::set_autocast_cache_enabled(outer_autocast_cache_);
  enforce(outer_);
}

std::optional<std::string> foreign_mode() {
  const auto included = c10::impl::tls_local_dispatch_key_set().included_;
  const auto foreign = included - c10::default_included_set;
  if (foreign.empty()) return std::nullopt;
  return c10::str("a dispatch mode, tracer or transform is active (",
                  foreign.highestPriorityTypeId(), ")");
}

}  // namespace polytrace::ir
