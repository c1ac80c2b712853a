#include "explore/progress.h"

#include <unistd.h>

#include <iostream>
#include <utility>

namespace polytrace::explore {
namespace {

constexpr const char* kWipe = "\r\033[K";

}  // namespace

Progress::Progress(std::string label, size_t total)
    : label_(std::move(label)), total_(total), is_shown_(total != 1 && isatty(STDERR_FILENO) != 0) {
  if (total_ > 0) draw_bar();
}

Progress::~Progress() {
  if (is_shown_) std::cerr << kWipe;
}

void Progress::advance() {
  ++done_;
  draw_bar();
}

void Progress::show(const std::string& state) const {
  if (is_shown_) std::cerr << kWipe << label_ << ' ' << state;
}

void Progress::draw_bar() const {
  constexpr size_t kWidth = 30;
  const size_t filled = done_ * kWidth / total_;
  show("[" + std::string(filled, '#') + std::string(kWidth - filled, '.') + "] " +
       std::to_string(done_) + "/" + std::to_string(total_));
}

}  // namespace polytrace::explore
