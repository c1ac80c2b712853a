// A line on standard error, drawn only if that is a terminal and wiped at the end.
#pragma once

#include <string>

namespace polytrace::explore {

class Progress {
 public:
  // Without a total there is no bar, and `show` tells how far the work is.
  explicit Progress(std::string label, size_t total = 0);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void advance();
  void show(const std::string& state) const;

 private:
  void draw_bar() const;

  std::string label_;
  size_t total_;
  size_t done_ = 0;
  bool is_shown_;
};

}  // namespace polytrace::explore
