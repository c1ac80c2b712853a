#include "torchscript/progress.h"

#include <unistd.h>

#include <iostream>
#include <utility>

namespace polytrace::torchscript {

Progress::Progress(std::string label, size_t total)
    : label_(std::move(label)), total_(total), is_shown_(total > 1 && isatty(STDERR_FILENO) != 0) {
  draw();
}

Progress::~Progress() {
  if (is_shown_) std::cerr << "\r\033[K";
}

void Progress::advance() {
  ++done_;
  draw();
}

void Progress::draw() const {
  if (!is_shown_) return;
  constexpr size_t kWidth = 30;
  const size_t filled = done_ * kWidth / total_;
  std::cerr << '\r' << label_ << " [" << std::string(filled, '#')
            << std::string(kWidth - filled, '.') << "] " << done_ << '/' << total_;
}

}  // namespace polytrace::torchscript
