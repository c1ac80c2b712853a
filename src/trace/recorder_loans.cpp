// How the recorder follows the weights that a model lends, as loans.h describes them.
#include "trace/recorder.h"

namespace polytrace::trace {
namespace {

[[noreturn]] void refuse_assignment() {
  throw Refused(Reason::ChangesState, "it assigns to a tensor's `.data`");
}

}  // namespace

bool Recorder::lives_in(const at::Tensor& tensor, ValueId id) const {
  const auto storage = storage_of_.find(tensor.storage().unsafeGetStorageImpl());
  return storage != storage_of_.end() && storage->second == id;
}

// A weight may be given only the cast of itself that has just been made.
void Recorder::expect_assignment(const at::Tensor& weight, const at::Tensor& source) {
  if (weight.is_same(source)) return;
  const ValueId from = resolve(weight);
  const ValueId to = resolve(source);
  if (!tape_.nodes.empty() && !tape_.nodes.back().results.empty()) {
    Node& cast = tape_.nodes.back();
    Loan* loan = find_loan(loans_, weight);
    if (cast.results[0].value() == to && !cast.arguments.empty() &&
        cast.arguments[0].value() == from) {
      if (cast.lends) return;
      cast.lends = true;
      if (loan == nullptr && tape_.values[from].origin == Value::Origin::State &&
          widens(tape_, cast)) {
        return loans_.push_back(Loan::of(weight, from, to));
      }
      if (loan != nullptr && loan->narrow == kNoValue && narrows(tape_, cast) &&
          source.scalar_type() == loan->original.scalar_type()) {
        loan->narrow = to;
        return;
      }
    }
  }
  refuse_assignment();
}

// The assignment itself is not seen, so this looks at what has become of each weight.
void Recorder::follow_loans() {
  std::erase_if(loans_, [&](const Loan& loan) {
    const c10::TensorImpl* weight = loan.weight.unsafeGetTensorImpl();
    if (value_of_.at(weight) == loan.state && lives_in(loan.weight, loan.wide)) {
      add_alias(loan.wide, loan.weight);
    }
    if (!lives_in(loan.weight, loan.narrow) || !loan.can_end()) return false;
    loan.end();
    value_of_[weight] = loan.state;
    return true;
  });
}

void Recorder::check_loans_unwritten(const Node& node) const {
  for (const ValueId id : node.written) {
    const ValueId storage = tape_.values[id].storage;
    for (const Loan& loan : loans_) {
      if (storage == tape_.values[loan.state].storage || storage == loan.wide ||
          storage == loan.narrow) {
        refuse_assignment();
      }
    }
  }
}

void Recorder::close_loans() {
  follow_loans();
  if (!loans_.empty()) refuse_assignment();
}

}  // namespace polytrace::trace
