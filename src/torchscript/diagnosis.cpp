#include "torchscript/diagnosis.h"

#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/runtime/jit_exception.h>

#include <sstream>
#include <unordered_map>

#include "explore/wording.h"
#include "trace/interception.h"
#include "trace/tape.h"

namespace polytrace::torchscript {
namespace {

// A traced node's source is the Python stack that made it: "file(line): function", innermost first.
std::string running_line() {
  const auto stack = torch::jit::currentCallstack();
  if (stack.empty()) return {};
  const auto range =
      stack.front().range.findSourceRangeThatGenerated().value_or(stack.front().range);
  if (!range.source()) return {};
  std::istringstream frames(range.source()->text_str().str());
  for (std::string frame; std::getline(frames, frame);) {
    const size_t end = frame.rfind("): ");
    const size_t start = frame.rfind('(', end);
    if (end == std::string::npos || start == std::string::npos) break;
    if (frame.find("/torch/nn/") != std::string::npos) continue;
    if (frame.find("/torch/_") != std::string::npos) continue;
    return frame.substr(0, start) + ":" + frame.substr(start + 1, end - start - 1);
  }
  const auto place = range.file_line_col();
  return place ? c10::str(std::get<0>(*place), ":", std::get<1>(*place)) : "";
}

class UpsampleTracker final : public trace::Interceptor {
 public:
  std::string findings;

  void on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) override {
    const size_t base = stack.size() - op.schema().arguments().size();
    size_t latest = 0;
    for_each_tensor(stack, base, [&](size_t& upsample) { latest = std::max(latest, upsample); });
    try {
      op.callBoxed(stack);
    } catch (...) {
      findings = "\n  in " + describe(op);
      if (latest != 0) findings += "\n  after " + upsamples_[latest - 1];
      throw;
    }
    if (op.operator_name().name.find("upsample") != std::string::npos) {
      upsamples_.push_back(describe(op));
      latest = upsamples_.size();
    }
    for_each_tensor(stack, base, [&](size_t& upsample) { upsample = latest; });
  }

  void on_hidden_read() override {}

 private:
  static std::string describe(const c10::OperatorHandle& op) {
    const std::string line = running_line();
    return op.operator_name().name + (line.empty() ? "" : "  (" + line + ")");
  }

  template <class Visit>
  void for_each_tensor(const torch::jit::Stack& stack, size_t base, Visit&& visit) {
    for (const c10::IValue& value : std::span(stack).subspan(base)) {
      for (const at::Tensor& tensor : ir::tensors_in(value)) {
        visit(fed_by_[tensor.unsafeGetTensorImpl()]);
      }
    }
  }

  std::vector<std::string> upsamples_;
  std::unordered_map<const c10::TensorImpl*, size_t> fed_by_;  // counts from 1
};

}  // namespace

std::string diagnose(c10::function_ref<void()> run) {
  UpsampleTracker tracker;
  try {
    const trace::Interception interception(tracker);
    run();
  } catch (const std::exception& error) {
    return explore::gist_of(error) + tracker.findings;
  }
  return "it fails only now and then";
}

}  // namespace polytrace::torchscript
