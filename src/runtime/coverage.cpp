#include "runtime/coverage.h"

#include <algorithm>
#include <utility>

#include "runtime/cache.h"

namespace polytrace::runtime {

Coverage::Coverage(std::string key, std::vector<std::string> input_names)
    : key(std::move(key)), input_names(std::move(input_names)) {}

std::vector<std::shared_ptr<Derivation>> Coverage::admitting(const std::string& context,
                                                             std::span<const int64_t> sizes) const {
  std::vector<std::shared_ptr<Derivation>> found;
  const std::scoped_lock lock(mutex_);
  for (const Route& route : routes_) {
    const Derivation& derivation = *route.derivation;
    if (derivation.context == context && guards::admits(derivation.general.guards, sizes)) {
      found.push_back(route.derivation);
    }
  }
  return found;
}

Route* Coverage::route_of(const std::shared_ptr<Derivation>& derivation) {
  const auto found = std::ranges::find(routes_, derivation, &Route::derivation);
  if (found != routes_.end()) return &*found;
  overflowed_ = routes_.size() == limits::kSpecializations;
  return overflowed_ ? nullptr : &routes_.emplace_back(Route{derivation});
}

void Coverage::add(const std::shared_ptr<Derivation>& derivation) {
  const std::scoped_lock lock(mutex_);
  route_of(derivation);
}

void Coverage::confirm(const std::shared_ptr<Derivation>& derivation,
                       const std::vector<int64_t>& sizes) {
  const std::scoped_lock lock(mutex_);
  Route* route = route_of(derivation);
  if (route != nullptr && route->confirmed.size() < limits::kConfirmedSizes) {
    route->confirmed.insert(sizes);
  }
}

std::vector<Route> Coverage::routes() const {
  std::unique_lock lock(mutex_);
  if (overflowed_) {
    throw std::length_error(c10::str("the model has needed more than ", limits::kSpecializations,
                                     " specializations, which is the most that a file holds"));
  }
  std::vector<Route> routes = routes_;
  lock.unlock();
  // Guards derived later are also wrong if they claim a size at which the model did otherwise.
  for (Route& route : routes) {
    const Derivation& own = *route.derivation;
    const auto claims = [&](const auto& sizes) {
      return guards::admits(own.general.guards, sizes);
    };
    route.only_confirmed =
        own.contradicted || std::ranges::any_of(routes, [&](const Route& other) {
          return other.derivation->contradicted && std::ranges::any_of(other.confirmed, claims);
        });
  }
  return routes;
}

}  // namespace polytrace::runtime
