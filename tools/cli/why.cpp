// Where the time of past and running processes went.
#include <iostream>
#include <set>

#include "describe.h"
#include "store/counter_file.h"
#include "text.h"
#include "verbs.h"

namespace polytrace::cli {
namespace {

using store::Outcome;
using store::ProcessCounters;

std::vector<ProcessCounters> counters_to_show(const Catalog& catalog, const WhyOptions& options) {
  std::vector<ProcessCounters> all = catalog.counters();
  if (options.model) {
    std::set<std::string> models;
    for (const ProcessCounters& process : all) {
      for (const store::Account& account : process.accounts) models.insert(account.model);
    }
    const std::set<std::string> chosen = models_named(models, *options.model);
    for (ProcessCounters& process : all)
      std::erase_if(process.accounts, [&](const auto& one) { return !chosen.contains(one.model); });
  }
  // An earlier run's causes may have been mended since.
  std::set<std::string> shown;
  for (ProcessCounters& process : all) {
    if (!options.all && !process.is_running)
      std::erase_if(process.accounts, [&](const auto& one) { return shown.contains(one.model); });
    for (const store::Account& account : process.accounts) shown.insert(account.model);
  }
  std::erase_if(all, [](const ProcessCounters& process) { return process.accounts.empty(); });
  return all;
}

double seconds_in(std::chrono::duration<double> time) { return time.count(); }

Json account_json(const store::Account& account) {
  Json costs = Json::array();
  for (const store::Cost& cost : account.ranked_costs()) {
    costs.push_back({{"kind", cost.outcome == Outcome::Confirmation ? "confirmation"
                              : cost.outcome == Outcome::Recording  ? "recording"
                                                                    : "eager"},
                     {"calls", cost.calls},
                     {"share", account.share_of(cost.time)},
                     {"cause", cost.cause},
                     {"trail", cost.trail},
                     {"remedy", cost.remedy}});
  }
  return {{"model", account.model},
          {"replays", account.count(Outcome::Replay)},
          {"confirmations", account.count(Outcome::Confirmation)},
          {"recordings", account.count(Outcome::Recording)},
          {"fallbacks", account.count(Outcome::Fallback)},
          {"partial", account.count(Outcome::Partial)},
          {"seconds", seconds_in(account.time())},
          {"share_replayed", account.share_of(account.replayed)},
          {"costs", std::move(costs)}};
}

Json process_json(const ProcessCounters& process) {
  Json models = Json::array();
  for (const store::Account& account : process.accounts) models.push_back(account_json(account));
  return {{"program", process.program},
          {"process", process.process},
          {"running", process.is_running},
          {"updated", iso_time(process.updated)},
          {"models", std::move(models)}};
}

void print_process(const ProcessCounters& process, bool full) {
  std::cout << styled(kBold, printable(process.program) + ", process " +
                                 std::to_string(process.process) +
                                 (process.is_running ? ": running" : ": ended") + ", last call " +
                                 age_text(process.updated))
            << '\n';
  for (const store::Account& account : process.accounts) {
    for (const std::string& line : summarize(account, full)) std::cout << printable(line) << '\n';
  }
}

}  // namespace

void why(const Catalog& catalog, const WhyOptions& options, Output output) {
  if (options.zero) {
    const size_t removed = catalog.remove_counters();
    if (output == Output::Json) return print_json({{"removed", removed}});
    std::cout << "Removed the counters of " << counted(removed, "process", "processes") << '\n';
    return;
  }
  const std::vector<ProcessCounters> processes = counters_to_show(catalog, options);
  if (output == Output::Json) {
    Json all = Json::array();
    for (const ProcessCounters& process : processes) all.push_back(process_json(process));
    return print_json(std::move(all));
  }
  if (processes.empty()) {
    std::cout << "No wrapped model has been called with the cache "
              << printable(catalog.path().native()) << '\n';
  }
  for (const ProcessCounters& process : processes) {
    if (&process != processes.data()) std::cout << '\n';
    print_process(process, options.all);
  }
}

}  // namespace polytrace::cli
