#include "sweeping/warm.h"

#include <c10/core/GradMode.h>

#include "explore/explorer.h"
#include "explore/wording.h"
#include "log/log.h"
#include "sweeping/without_data.h"

namespace polytrace::sweeping {
namespace {

using explore::Outcome;
using explore::size_name;
using runtime::WatchResult;

constexpr size_t kScatteredSizes = 4;
constexpr size_t kScatteredOverHoles = 32;

constexpr const char* kOtherForm =
    "its arguments other than tensors differ from those at the first size, or the model's state "
    "does, and a file can hold only one set";

WatchResult watch_at(const Model& model, const Size& size) {
  // A strict model throws where another says that it may settle.
  for (int made = 1;; ++made) {
    try {
      return settle([&] { return model.call_at(size).watch({}); });
    } catch (const FallbackError&) {
      if (made == runtime::limits::kWatchesBeforeBackoff) throw;
    }
  }
}

[[noreturn]] void refuse_file(const Model& model, const Size& size, const std::string& reason) {
  throw std::runtime_error(
      c10::str(model.name, " cannot be exported for ", size_name(size), ", because ", reason));
}

std::vector<Hole> warm_listed(const Model& model, std::span<const Size> sizes, bool for_one_file) {
  if (sizes.empty()) throw std::invalid_argument("sizes is empty");
  explore::Progress progress("Warming " + model.name, sizes.size());
  std::vector<Hole> holes;
  std::shared_ptr<runtime::BranchSet> first;
  for (const Size& size : sizes) {
    const WatchResult found = watch_at(model, size);
    if (!first) first = found.update.branch_set;
    if (found.refusal) holes.push_back({size, found.refusal->text()});
    if (for_one_file && (found.refusal || found.update.branch_set != first))
      refuse_file(model, size, found.refusal ? holes[0].reason : kOtherForm);
    progress.advance();
  }
  return holes;
}

explore::Probe probe_of(const Call& call) {
  explore::Probe probe{{}, call.form};
  for (const at::Tensor& tensor : call.tensors) {
    probe.sizes.insert(probe.sizes.end(), tensor.sizes().begin(), tensor.sizes().end());
    probe.elements += tensor.numel();
  }
  return probe;
}

bool is_full(const runtime::BranchSet& branches) {
  try {
    return branches.branches().size() >= runtime::limits::kSpecializations;
  } catch (const std::length_error&) {
    return true;
  }
}

// One exploration of one model.
class Expedition {
 public:
  Expedition(const Model& model, const Ranges& ranges, bool for_one_file)
      : model_(model),
        for_one_file_(for_one_file),
        space_(ranges, [&](const Size& size) { return probe_of(model.call_at(size)); }) {
    if (for_one_file) require_one_form();
    explorer_ = std::make_unique<explore::Explorer>(
        space_, [this](const Size& size) { return run(size); }, model.name);
  }

  explore::Explorer& explorer() { return *explorer_; }
  bool is_huge(const Size& size) { return forecast_.is_huge(space_.symbols_at(size)); }

  // Then the fault is likely in the call, and the model's own error says most.
  void require_an_accepted_size() const {
    if (first_error_ && !has_run_) std::rethrow_exception(first_error_);
  }

 private:
  // The numbers would be fixed in the file, which would take the tensors of every size.
  void require_one_form() const {
    std::vector<std::string> names;
    for (size_t axis = 0; axis < space_.axes().size(); ++axis) {
      if (explore::has_axis(space_.form_axes(), axis)) names.push_back(space_.axes()[axis].name);
    }
    if (names.empty() && !space_.has_random_form()) return;
    throw std::runtime_error(c10::str(
        model_.name, " cannot be exported, because its arguments other than tensors differ ",
        names.empty() ? "from call to call" : "with " + explore::joined(names, " and "),
        ", and a file can hold only one set. Pass them as tensors, or keep them fixed"));
  }

  Outcome run(const Size& size) {
    const bool without_data = is_huge(size);
    WatchResult found;
    Outcome failure;
    try {
      found = without_data ? forecast_.watch_without_data(model_, size, space_.symbols_at(size))
                           : watch_at(model_, size);
      if (found.refusal) failure = Outcome::hole(Hole::Kind::FellBack, found.refusal->text());
    } catch (const FallbackError& error) {
      failure = Outcome::hole(Hole::Kind::FellBack, error.what());
    } catch (const std::exception& error) {
      if (!first_error_) first_error_ = std::current_exception();
      failure = Outcome::hole(Hole::Kind::Rejected, explore::gist_of(error));
    }
    if (failure.is_hole && without_data) {
      return Outcome::hole(
          Hole::Kind::Unexplored,
          "it is too large to run, and could not be explored without data: " + failure.reason);
    }
    if (failure.kind == Hole::Kind::Rejected)
      return Outcome::hole(failure.kind, "the model rejects it: " + failure.reason);
    has_run_ = true;
    if (failure.is_hole && for_one_file_) refuse_file(model_, size, failure.reason);
    return failure.is_hole ? failure : outcome_of(found, size, without_data);
  }

  Outcome outcome_of(const WatchResult& found, const Size& size, bool was_without_data) {
    const runtime::CacheUpdate& update = found.update;
    if (!first_) first_ = update.branch_set;
    if (for_one_file_ && update.branch_set != first_) refuse_file(model_, size, kOtherForm);
    forecast_.learn(update.derivation, was_without_data);
    return {.guards = update.derivation->general.guards,
            .sizes = found.sizes,
            .symbol_names = symbol_names(update.entry->specialization),
            .is_last = for_one_file_ && is_full(*first_)};
  }

  const Model& model_;
  const bool for_one_file_;
  explore::Space space_;
  Forecast forecast_;
  std::shared_ptr<runtime::BranchSet> first_;
  std::exception_ptr first_error_;
  bool has_run_ = false;
  std::unique_ptr<explore::Explorer> explorer_;
};

}  // namespace

WatchResult settle(c10::function_ref<WatchResult()> watch) {
  const c10::NoGradGuard no_grad;
  WatchResult latest = watch();
  for (int made = 1; made < runtime::limits::kWatchesBeforeBackoff && latest.may_settle(); ++made) {
    latest = watch();
  }
  return latest;
}

std::vector<Hole> warm(const Model& model, const Sizes& sizes, bool for_one_file) {
  if (sizes.listed) return warm_listed(model, *sizes.listed, for_one_file);
  const c10::NoGradGuard no_grad;
  std::vector<Hole> holes;
  {
    Expedition expedition(model, sizes.ranges, for_one_file);
    expedition.require_an_accepted_size();
    holes = expedition.explorer().holes();
  }
  for (const Hole& hole : holes) {
    if (hole.kind == Hole::Kind::Unexplored)
      log::warn(c10::str(model.name, " is not covered at ", hole.size, ": ", hole.reason));
  }
  return holes;
}

Itinerary itinerary_for(const Model& model, const Model* subject, const Sizes& sizes) {
  if (sizes.listed) return Itinerary::of(*sizes.listed, sizes.ranges);
  const c10::NoGradGuard no_grad;
  Expedition own(model, sizes.ranges, /*for_one_file=*/false);
  own.require_an_accepted_size();
  std::vector<Size> telling = own.explorer().telling_sizes();
  std::vector<Hole> unknown;
  const auto note_holes = [&](Expedition& expedition, const char* whose) {
    for (const Hole& hole : expedition.explorer().holes()) {
      if (hole.kind == Hole::Kind::Rejected) continue;
      unknown.push_back({hole.size, c10::str(whose, " branches are not known: ", hole.reason),
                         Hole::Kind::Unexplored});
    }
  };
  const auto add = [&](const std::vector<Size>& more) {
    telling.insert(telling.end(), more.begin(), more.end());
  };
  note_holes(own, "the model's");
  if (subject != nullptr) {
    Expedition other(*subject, sizes.ranges, /*for_one_file=*/false);
    add(other.explorer().telling_sizes());
    add(own.explorer().crossings_with(other.explorer()));
    note_holes(other, "the subject's");
  }
  add(own.explorer().scattered_sizes(unknown.empty() ? kScatteredSizes : kScatteredOverHoles));
  const auto huge =
      std::ranges::stable_partition(telling, [&](const Size& size) { return !own.is_huge(size); });
  if (huge.begin() == telling.begin())
    throw std::runtime_error("every size is too large to run: give smaller ranges, or the sizes");
  Itinerary itinerary = Itinerary::of({telling.begin(), huge.begin()}, sizes.ranges);
  for (const Hole& hole : unknown)
    log::warn(c10::str("the sweep only samples sizes like ", hole.size, ", as ", hole.reason));
  itinerary.left_out = std::move(unknown);
  if (!huge.empty()) {
    itinerary.left_out.push_back(
        {huge[0], c10::str("it is too large to run, as are ", huge.size() - 1, " more"),
         Hole::Kind::Unexplored});
  }
  return itinerary;
}

Subject wrapped_subject(const std::string& model, std::function<Example(const Size&)> example_at,
                        const std::vector<const runtime::Function*>& functions) {
  const auto replays = [functions] {
    int64_t count = 0;
    for (const runtime::Function* function : functions)
      count += function->stats().replays + function->report().partial();
    return count;
  };
  const auto fallback = [functions]() -> std::string {
    for (const runtime::Function* function : functions) {
      if (const auto refusal = function->report().latest_refusal()) return refusal->text();
    }
    return runtime::is_disabled() ? "POLYTRACE_DISABLE is set" : "each call of it is watched anew";
  };
  return {"The wrapped " + model, std::move(example_at), replays, fallback};
}

std::string branch_between(const Model& model, const Size& first, const Size& second) {
  WatchResult origin;
  WatchResult other;
  try {
    origin = watch_at(model, first);
    other = watch_at(model, second);
  } catch (const FallbackError& error) {
    return std::string("and ") + error.what();
  }
  if (const auto& refusal = origin.refusal ? origin.refusal : other.refusal)
    return "because " + refusal->text();
  if (origin.sizes.size() != other.sizes.size()) return "because its tensors differ in rank";
  const auto names = symbol_names(origin.update.entry->specialization);
  std::vector<std::string> broken;
  for (const guards::Guard& guard : origin.update.derivation->general.guards) {
    if (guards::first_broken({&guard, 1}, other.sizes) != nullptr) {
      broken.push_back("because the trace assumes " + guards::to_string(guard, names));
    }
  }
  return broken.empty() ? "though the model takes no other branch: the trace has baked in a number"
                        : explore::joined(broken, "\n  ");
}

}  // namespace polytrace::sweeping
