#include "detours.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/lift_fresh.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "torch_objects.h"
#include "trace/interception.h"
#include "trace/proxy.h"

namespace polytrace::python {
namespace {

constexpr int64_t kMostValuesRead = 4096;

thread_local Detours* current_detours = nullptr;
// Of the thread's latest watched run.
thread_local runtime::StateId latest_state = runtime::kUnknownState;
thread_local MemoUses latest_uses;

template <class Work>
auto unwatched(Work&& work) {
  const trace::Interception::Pause pause;
  return work();
}

py::object cache_info_of(PyObject* memo) {
  return unwatched([&]() -> py::object { return py::handle(memo).attr("cache_info")(); });
}

bool has_missed(const py::object& before, const py::object& after) {
  return !before.attr("misses").equal(after.attr("misses"));
}

bool is_guardable(PyObject* object) {
  if (!is_bare_tensor(object)) return false;
  const at::Tensor& tensor = tensor_in(object);
  // A proxy stands for one that has passed in the watched run.
  return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true) &&
         (trace::Proxy::of(tensor) != nullptr ||
          (ir::unsupported_kind(tensor) == nullptr && tensor.numel() <= kMostValuesRead));
}

}  // namespace

void use_again(const MemoUses& uses) {
  for (PyObject* use : uses) {
    py::dict keywords;
    checked(PyDict_MergeFromSeq2(keywords.ptr(), PyTuple_GET_ITEM(use, 2), /*override=*/1));
    checked(PyObject_Call(PyTuple_GET_ITEM(use, 0), PyTuple_GET_ITEM(use, 1), keywords.ptr()));
  }
}

// The same for all threads, so they are replaced only while one needs them. Guarded by the GIL.
struct Detours::Hooks {
  static inline int users = 0;
  static inline PyMethodDef* tolist = nullptr;
  static inline PyCFunction plain_tolist = nullptr;
  static inline PyTypeObject* memo_class = nullptr;
  static inline ternaryfunc plain_memo_call = nullptr;

  static void install() {
    if (tolist == nullptr) {
      const py::object memo = py::module_::import("functools").attr("_lru_cache_wrapper");
      const py::object method = py::module_::import("torch._C").attr("TensorBase").attr("tolist");
      memo_class = reinterpret_cast<PyTypeObject*>(memo.ptr());
      tolist = reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
    }
    if (users++ > 0) return;
    plain_tolist = std::exchange(tolist->ml_meth, on_tolist);
    plain_memo_call = std::exchange(memo_class->tp_call, on_memo_call);
  }

  static void remove() {
    if (--users > 0) return;
    tolist->ml_meth = plain_tolist;
    memo_class->tp_call = plain_memo_call;
  }

  static bool is_watched() {
    return current_detours != nullptr && !trace::Interception::hidden() &&
           PyThreadState_Get()->tracing == 0;
  }

  // A function mode calls it again, having stepped aside.
  static PyObject* on_tolist(PyObject* tensor, PyObject* unused) {
    if (!is_watched() || at::impl::torch_function_mode_enabled() || !is_guardable(tensor))
      return plain_tolist(tensor, unused);
    py::object values;
    without_throwing([&] { values = current_detours->read_values(tensor); });
    return values.release().ptr();
  }

  static PyObject* on_memo_call(PyObject* memo, PyObject* arguments, PyObject* keywords) {
    if (!is_watched() || !current_detours->snapshot_.contains(memo))
      return plain_memo_call(memo, arguments, keywords);
    py::object result;
    without_throwing([&] { result = current_detours->call_memo(memo, arguments, keywords); });
    return result.release().ptr();
  }
};

Detours::Detours(Snapshot& snapshot, Notes& notes, Pass pass)
    : snapshot_(snapshot), notes_(notes), pass_(pass) {
  Hooks::install();
  current_detours = this;
  if (pass != Pass::Watched) return;
  latest_state = snapshot.id;
  latest_uses.clear();
}

Detours::~Detours() {
  current_detours = nullptr;
  Hooks::remove();
}

bool Detours::can_guard(PyObject* method) {
  return PyCFunction_Check(method) &&
         reinterpret_cast<PyCFunctionObject*>(method)->m_ml == Hooks::tolist &&
         is_guardable(PyCFunction_GET_SELF(method));
}

const MemoUses& Detours::latest_memo_uses(const Snapshot& snapshot) {
  if (snapshot.id != latest_state)
    throw trace::Refused(trace::Reason::NotRepeatable, "another call was made as it ended");
  return latest_uses;
}

py::object Detours::read_values(PyObject* tensor) {
  const at::Tensor& read = tensor_in(tensor);
  const auto as_list = [](const at::Tensor& values) {
    return unwatched(
        [&] { return checked(Hooks::plain_tolist(to_python(values).ptr(), nullptr)); });
  };
  if (pass_ == Pass::Watched) {
    notes_.values_read.push_back(
        unwatched([&] { return read.clone(at::MemoryFormat::Contiguous); }));
  }
  const at::Tensor& values = notes_.values_read.at(reads_++);
  at::equal(read, at::lift_fresh(unwatched([&] { return values.clone(); })));
  return as_list(values);
}

bool Detours::holds_temporary(PyObject* key) const {
  if (key == nullptr) return false;
  if (is_tensor(key) || is_generator(key)) return !snapshot_.reaches(key);
  return (PyTuple_Check(key) || PyDict_CheckExact(key) || PyFrozenSet_Check(key)) &&
         std::ranges::any_of(contents_of(key).items,
                             [&](const py::object& item) { return holds_temporary(item.ptr()); });
}

void Detours::stop_at_miss() {
  const Detours* const detours = current_detours;
  if (detours != nullptr && detours->memo_ != nullptr &&
      has_missed(detours->cache_infos_.at(detours->memo_), cache_info_of(detours->memo_))) {
    throw std::runtime_error("a memoized function runs again");
  }
}

py::object Detours::call_memo(PyObject* memo, PyObject* arguments, PyObject* keywords) {
  const auto call = [&] { return Hooks::plain_memo_call(memo, arguments, keywords); };
  notes_.has_memo_of_temporary |= holds_temporary(arguments) || holds_temporary(keywords);
  // Another thread's miss may be taken for this call's. That costs a watched run only a pass.
  py::object& info = cache_infos_[memo];
  if (!info || pass_ == Pass::WithoutData) info = cache_info_of(memo);
  const py::object before = info;
  py::object result;
  if (pass_ == Pass::Watched) {
    result = py::reinterpret_steal<py::object>(unwatched(call));
  } else {
    memo_ = memo;
    result = py::reinterpret_steal<py::object>(call());
    memo_ = nullptr;
  }
  std::optional<py::error_already_set> error;
  if (!result) error.emplace();
  info = cache_info_of(memo);
  if (has_missed(before, info)) {
    (pass_ == Pass::Watched ? notes_.filled_memo : missed_again_) = true;
    if (result && pass_ == Pass::Watched) {
      auto unless_done = c10::make_scope_exit([&] { snapshot_.abandon(); });
      unwatched([&] { snapshot_.catch_up_with_memos(); });
      unless_done.release();
    }
  }
  if (error) throw *std::move(error);
  if (pass_ == Pass::Watched && !info.attr("maxsize").is_none())
    note_use(memo, arguments, keywords);
  return result;
}

void Detours::note_use(PyObject* memo, PyObject* arguments, PyObject* keywords) {
  if (notes_.has_memo_of_temporary) return;
  const py::tuple named =
      keywords == nullptr ? py::tuple() : py::tuple(checked(PyDict_Items(keywords)));
  latest_uses.push_back(
      snapshot_.checks.keep_once(py::make_tuple(py::handle(memo), py::handle(arguments), named)));
}

}  // namespace polytrace::python
