#include "torchscript/apart.h"

#include <ATen/Parallel.h>
#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <system_error>
#include <utility>

namespace polytrace::torchscript {
namespace {

// A verdict and its detail, small enough for a pipe to carry in one piece.
using Message = std::array<char, 4096>;

[[noreturn]] void serve(int pipe, size_t first, size_t count,
                        c10::function_ref<Trial(size_t)> attempt) {
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  for (const int fatal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) std::signal(fatal, SIG_DFL);
  at::set_num_threads(1);  // OpenMP's other threads did not survive the fork
  for (size_t index = first; index < count; ++index) {
    Trial trial{Verdict::Error, "an unknown error"};
    try {
      trial = attempt(index);
    } catch (const c10::Error& error) {
      trial.detail = error.what_without_backtrace();
    } catch (const std::exception& error) {
      trial.detail = error.what();
    } catch (...) {
      trial.verdict = Verdict::Error;  // nothing may unwind into the parent's code
    }
    Message message{static_cast<char>(trial.verdict)};
    trial.detail.copy(&message[1], message.size() - 2);
    if (TEMP_FAILURE_RETRY(write(pipe, message.data(), message.size())) < 0) break;
  }
  _exit(0);
}

std::string cause_of_death(pid_t child) {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return WIFSIGNALED(status) ? std::string("the process dies: ") + strsignal(WTERMSIG(status))
                             : "the process exits with " + std::to_string(WEXITSTATUS(status));
}

}  // namespace

void try_apart(size_t count, const std::function<int()>& fork,
               c10::function_ref<Trial(size_t)> attempt,
               c10::function_ref<bool(size_t, Trial)> receive) {
  for (size_t next = 0; next < count;) {
    std::array<int, 2> ends{-1, -1};
    pid_t child = -1;
    const auto clean_up = c10::make_scope_exit([&] {
      for (const int end : ends) close(end);
      if (child > 0 && kill(child, SIGKILL) == 0) cause_of_death(child);
    });
    if (pipe2(ends.data(), O_CLOEXEC) == 0) child = fork();
    if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot fork");
    if (child == 0) {
      close(ends[0]);
      serve(ends[1], next, count, attempt);
    }
    close(std::exchange(ends[1], -1));

    while (next < count && child > 0) {
      Message message{};
      const bool answered = TEMP_FAILURE_RETRY(read(ends[0], message.data(), message.size())) > 0;
      Trial trial = answered ? Trial{static_cast<Verdict>(message[0]), &message[1]}
                             : Trial{Verdict::Crashes, cause_of_death(std::exchange(child, -1))};
      if (trial.verdict == Verdict::Error) throw std::runtime_error(trial.detail);
      if (!receive(next++, std::move(trial))) return;
    }
  }
}

}  // namespace polytrace::torchscript
