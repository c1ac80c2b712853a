#include "backends/cuda/driver.h"

#include <dlfcn.h>

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>

#include "log/log.h"

namespace polytrace::cuda {
namespace {

std::atomic<Driver*> cpu_driver = nullptr;

// Beside this library. Found as that is loaded, since its path may be a relative one.
std::filesystem::path find_library() noexcept {
  Dl_info own{};
  dladdr(&cpu_driver, &own);
  std::error_code ignored;
  return std::filesystem::absolute(own.dli_fname, ignored).replace_filename("libpolytrace_cuda.so");
}
const std::filesystem::path kLibrary = find_library();

Driver* load_for(c10::Device device) {
  TORCH_CHECK(std::string_view(POLYTRACE_WHY_NO_CUDA).empty(),
              "polytrace was built without CUDA, since " POLYTRACE_WHY_NO_CUDA);
  void* library = dlopen(kLibrary.c_str(), RTLD_NOW | RTLD_LOCAL);
  TORCH_CHECK(library != nullptr, dlerror());
  void* entry = dlsym(library, "polytrace_cuda_driver");
  TORCH_CHECK(entry != nullptr, dlerror());
  Driver* driver = reinterpret_cast<decltype(&polytrace_cuda_driver)>(entry)();
  driver->check(device);
  return driver;
}

}  // namespace

Driver* driver_for(c10::Device device) {
  if (!device.is_cuda()) return device.is_cpu() ? cpu_driver.load() : nullptr;
  static std::mutex mutex;
  static std::map<c10::DeviceIndex, Driver*> known;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = known.emplace(device.index(), nullptr);
  try {
    if (is_new) entry->second = load_for(device);
  } catch (const c10::Error& error) {
    log::warn(c10::str("fast_cuda has no effect on ", device, ": ", error.msg()));
  }
  return entry->second;
}

void serve_cpu_with(Driver* driver) { cpu_driver = driver; }

}  // namespace polytrace::cuda
