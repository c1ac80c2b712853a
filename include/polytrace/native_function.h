// What polytrace.h needs of the library. Nothing here is for users.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <memory>
#include <source_location>
#include <string>
#include <type_traits>
#include <typeinfo>

#include "polytrace/options.h"

namespace torch::nn {
class Module;
}

namespace polytrace::detail {

struct Model {
  std::shared_ptr<torch::nn::Module> module;
  c10::IValue script;
  std::source_location where;
};

// A call that is yet to be made.
struct Invocation {
  c10::IValue arguments;
  // Tells apart the overloads and instantiations that equal values could reach.
  const std::type_info* types;
  std::function<c10::IValue(const c10::IValue& arguments)> body;
};

struct Wrapping;

class NativeFunction {
 public:
  NativeFunction(Model model, Options options);

  c10::IValue call(const Invocation& invocation) const;
  Stats stats() const;
  std::string explain(ExplainOptions options) const;
  Wrapping& wrapping() const { return *wrapping_; }

 private:
  std::shared_ptr<Wrapping> wrapping_;
};

// A string literal is kept as a string.
template <class T>
using Stored = std::conditional_t<std::is_convertible_v<const T&, const char*>, std::string, T>;

template <class Module>
auto pointer_to(const Module& module) {
  if constexpr (requires { module.ptr(); }) {
    return module.ptr();
  } else {
    return module;
  }
}

}  // namespace polytrace::detail
