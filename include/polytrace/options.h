// The settings, counters and errors of a wrapped model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>

namespace polytrace {

enum class Precision : uint8_t {
  Full,  // the model's own types
  Fp8,   // replays round the operands of linear layers to 8-bit floats
  Int8,  // or to 8-bit integers
};

struct Options {
  // Find a new size's guards again from the model's code, in place of trusting known ones.
  bool confirm = false;
  // Throw FallbackError in place of running eagerly.
  bool strict = false;
  // Run eagerly after each replay too, and throw VerificationError on a difference.
  bool verify = false;
  // Use only the rewrites that keep results equal to eager's bit for bit.
  bool exact = false;
  // The disk cache's folder. Unset means the default one, and an empty path turns it off.
  std::optional<std::filesystem::path> cache_dir;
  // Read before each call. It vouches for all that the model depends on beside its arguments and
  // registered tensors, so that a replay can skip the model's code.
  std::function<std::string()> key;
  // On CUDA tensors, use polytrace's own kernels and CUDA graphs.
  bool fast_cuda = false;
  // Anything but Full contradicts `exact`.
  Precision precision = Precision::Full;
};

struct ExplainOptions {
  // As `full`, with the operations that a replay runs.
  bool plans = false;
  // Print every cause, and each specialization with its guards.
  bool full = false;
};

// Each call counts as exactly one of the first four.
struct Stats {
  int64_t replays = 0;        // ran a known graph; with `key`, none of the model's code
  int64_t confirmations = 0;  // ran the model's code, and found that a known graph fits
  int64_t recordings = 0;     // ran the model, and learned a new specialization
  int64_t fallbacks = 0;      // ran the model, and kept nothing
  int64_t graphs = 0;         // distinct graphs held
  int64_t disk_hits = 0;      // specializations taken from the disk cache
};

struct FallbackError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct VerificationError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace polytrace
