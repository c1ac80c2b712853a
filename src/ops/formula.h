// The formula of `polytrace::pointwise`, in postfix order with one character for each step:
// "ab*#+S" is silu(inputs[0] * inputs[1] + constants[0]).
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace polytrace::ops::formula {

inline constexpr char kFirstInput = 'a';
inline constexpr size_t kMostInputs = 12;
inline constexpr size_t kMostDepth = 6;  // of operands that wait
inline constexpr size_t kMostSteps = 48;

inline constexpr char kConstant = '#';  // the next one
inline constexpr std::string_view kBinary = "+-*/";
inline constexpr char kSilu = 'S';
inline constexpr char kGelu = 'G';
inline constexpr char kTanhGelu = 'T';
inline constexpr char kSquare = 'Q';
inline constexpr char kSigmoid = 'L';
inline constexpr char kRelu = 'R';
// Steps are taken in float32. These round a result as eager did when it stored it.
inline constexpr char kToBFloat16 = 'B';
inline constexpr char kToFloat16 = 'H';
inline constexpr std::string_view kUnary = "SGTQLRBH";

constexpr std::optional<size_t> input_of(char step) {
  const bool is_input =
      step >= kFirstInput && static_cast<size_t>(step - kFirstInput) < kMostInputs;
  return is_input ? std::optional<size_t>(step - kFirstInput) : std::nullopt;
}

// Whether it computes one result from just these operands, within the limits.
bool is_valid(std::string_view formula, size_t inputs, size_t constants);

// Whether it leaves a linear layer room for the steps and operands of its own. Each operand is
// read as one matrix for each sample.
bool fits_epilogue(std::string_view formula, size_t operands, int64_t rank);

}  // namespace polytrace::ops::formula
