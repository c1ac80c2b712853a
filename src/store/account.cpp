#include "store/account.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>

namespace polytrace::store {
namespace {

constexpr size_t kCostsInBrief = 3;
// A few confirmations are the normal price of new sizes, and call for no remedy.
constexpr int64_t kHarmlessConfirmations = 8;
constexpr std::string_view kUnderShare = "        ";

std::string share_text(double share) {
  std::ostringstream text;
  text << std::setw(5) << std::lround(100 * share) << "%  ";
  return text.str();
}

std::string time_text(std::chrono::duration<double> time) {
  const bool is_short = time.count() < 1;
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << time.count() * (is_short ? 1000 : 1)
       << (is_short ? " ms" : " s");
  return text.str();
}

std::string heading_of(const Account& account) {
  const int64_t partial = account.count(Outcome::Partial);
  return account.model + ": " + counted(account.count(Outcome::Replay), "replay") + ", " +
         counted(account.count(Outcome::Confirmation), "confirmation") + ", " +
         counted(account.count(Outcome::Recording), "recording") + ", " +
         counted(account.count(Outcome::Fallback), "fallback") +
         (partial == 0 ? "" : ", " + counted(partial, "partial call"));
}

std::string subject_of(const Cost& cost) {
  if (cost.outcome == Outcome::Fallback)
    return cost.calls == 0 ? "eager in submodules" : "eager in " + counted(cost.calls, "call");
  const std::string noun = cost.outcome == Outcome::Recording ? "recording" : "confirmation";
  return cost.calls == 0 ? noun + "s of submodules" : counted(cost.calls, noun);
}

bool calls_for_remedy(const Cost& cost, const Account& account) {
  return cost.outcome == Outcome::Fallback ||
         cost.calls > std::max(kHarmlessConfirmations, account.count(Outcome::Replay));
}

}  // namespace

std::chrono::nanoseconds Account::time() const {
  std::chrono::nanoseconds total = replayed;
  for (const Cost& cost : costs) total += cost.time;
  return total;
}

double Account::share_of(std::chrono::nanoseconds part) const {
  return std::chrono::duration<double>(part) / std::max(time(), std::chrono::nanoseconds(1));
}

std::vector<Cost> Account::ranked_costs() const {
  std::vector<Cost> ranked = costs;
  std::ranges::stable_sort(ranked, std::greater(), &Cost::time);
  return ranked;
}

std::vector<std::string> summarize(const Account& account, bool full) {
  std::vector<std::string> lines{heading_of(account)};
  lines.push_back(share_text(account.share_of(account.replayed)) + "of " +
                  time_text(account.time()) + " replayed");
  const std::vector<Cost> costs = account.ranked_costs();
  // A line that only counts a single cause might as well name it.
  const size_t named = full || costs.size() <= kCostsInBrief + 1 ? costs.size() : kCostsInBrief;
  std::chrono::nanoseconds rest = account.time() - account.replayed;
  for (size_t i = 0; i < named; ++i) {
    const Cost& cost = costs[i];
    rest -= cost.time;
    lines.push_back(share_text(account.share_of(cost.time)) + subject_of(cost) +
                    (cost.varies ? ", the latest because " : " because ") + cost.cause);
    if (!cost.trail.empty()) lines.push_back(std::string(kUnderShare) + cost.trail);
    if (!cost.remedy.empty() && calls_for_remedy(cost, account))
      lines.push_back(std::string(kUnderShare) + cost.remedy);
  }
  if (named < costs.size()) {
    lines.push_back(share_text(account.share_of(rest)) +
                    counted(static_cast<int64_t>(costs.size() - named), "other cause"));
  }
  return lines;
}

std::string counted(int64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

}  // namespace polytrace::store
