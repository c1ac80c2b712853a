// A bar on standard error, drawn only if that is a terminal and wiped at the end.
#pragma once

#include <string>

namespace polytrace::torchscript {

class Progress {
 public:
  Progress(std::string label, size_t total);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void advance();

 private:
  void draw() const;

  std::string label_;
  size_t total_;
  size_t done_ = 0;
  bool is_shown_;
};

}  // namespace polytrace::torchscript
