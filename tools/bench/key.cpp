// Times the example autoencoder's decode, wrapped without `key` and with one, and prints the
// median seconds as JSON for following.py.
//
//   bench_key ROUNDS HEIGHT WIDTH GROUPS CHANNELS...
#include <polytrace/polytrace.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>

#include "examples/autoencoder.h"

namespace {

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

void measure(int64_t rounds, const at::Tensor& latent, const example::AutoencoderConfig& config) {
  example::Autoencoder autoencoder(config);
  autoencoder->eval();
  const auto decode = &example::AutoencoderImpl::decode;
  const std::array ways{
      polytrace::wrap(autoencoder, decode, {.strict = true}),
      polytrace::wrap(autoencoder, decode, {.strict = true, .key = [] { return std::string(); }})};
  // One call records, and the next makes the plan.
  for (const auto& way : ways) {
    const at::Tensor eager = way(latent);
    if (!((way(latent) - eager).abs().max() / eager.abs().max()).le(1e-4).item<bool>()) {
      throw std::runtime_error("a replay differs from the first call");
    }
  }

  std::array<std::vector<double>, 2> times;
  for (int64_t round = 0; round < rounds; ++round) {
    for (const int64_t way : {round % 2, 1 - round % 2}) {
      const auto start = std::chrono::steady_clock::now();
      ways[way](latent);
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      times[way].push_back(taken.count());
    }
  }
  for (const auto& way : ways) {
    if (way.stats().replays != rounds + 1) throw std::runtime_error(way.explain());
  }
  std::cout << R"({"without_key": )" << median(times[0]) << R"(, "with_key": )" << median(times[1])
            << "}\n";
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<int64_t> numbers;
  for (int i = 1; i < argc; ++i) numbers.push_back(std::strtoll(argv[i], nullptr, 10));
  if (numbers.size() < 5 || std::ranges::min(numbers) < 1) {
    std::cerr << "usage: bench_key ROUNDS HEIGHT WIDTH GROUPS CHANNELS...\n";
    return 2;
  }
  const at::NoGradGuard no_grad;
  at::manual_seed(0);
  const example::AutoencoderConfig config{
      .block_out_channels = {numbers.begin() + 4, numbers.end()}, .norm_num_groups = numbers[3]};
  measure(numbers[0], at::randn({1, config.latent_channels, numbers[1], numbers[2]}), config);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
