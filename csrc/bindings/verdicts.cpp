#include "bindings/verdicts.h"

#include <algorithm>
#include <functional>

namespace bn::python {
namespace {

// A dictionary as it is now. Ask `is_current` only while the dictionary is known to be alive.
struct Version {
  PyObject* dictionary;
#if PY_VERSION_HEX < 0x030C0000
  uint64_t tag = reinterpret_cast<PyDictObject*>(dictionary)->ma_version_tag;
  bool is_current() const { return Version{dictionary}.tag == tag; }
#else  // Python no longer counts the changes, but reports them
  std::shared_ptr<bool> is_unchanged = watched(dictionary);
  bool is_current() const { return *is_unchanged; }

  static std::shared_ptr<bool> watched(PyObject* dictionary) {
    static auto& flags = *new std::unordered_map<PyObject*, std::shared_ptr<bool>>;
    static const int watcher = PyDict_AddWatcher([](auto, PyObject* changed, auto, auto) {
      if (const auto flag = flags.extract(changed)) *flag.mapped() = false;
      return 0;
    });
    const bool is_watched = watcher >= 0 && !PyDict_Watch(watcher, dictionary);
    if (!is_watched) PyErr_Clear();  // other libraries have taken all the watchers
    return flags.try_emplace(dictionary, std::make_shared<bool>(is_watched)).first->second;
  }
#endif
};

// It is new after any change to the class or to a base, and 0 until the next lookup.
unsigned version_of_class(py::handle cls) {
  return reinterpret_cast<PyTypeObject*>(cls.ptr())->tp_version_tag;
}

py::object dict_if_any(py::handle owner) {
  const bool has_one = Py_TYPE(owner.ptr())->tp_dictoffset && !PyType_Check(owner.ptr());
  return has_one ? dict_of(owner) : py::object();
}

// Whether it cannot change, and refers to nothing that could.
bool is_constant(PyObject* value) {
  if (PyTuple_Check(value)) {
    PyObject** const items = PySequence_Fast_ITEMS(value);
    return std::all_of(items, items + PyTuple_GET_SIZE(value), is_constant);
  }
  return value == Py_None || value == Py_NotImplemented || PyBool_Check(value) ||
         PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value);
}

// Whether the value is in the dictionary, or in an ordinary dictionary in that.
bool holds(PyObject* dictionary, PyObject* value, bool looks_inside = true) {
  Py_ssize_t position = 0;
  for (PyObject* each; dictionary && PyDict_Next(dictionary, &position, nullptr, &each);) {
    const bool is_table = PyDict_CheckExact(each) || PyODict_CheckExact(each);
    if (each == value || (looks_inside && is_table && holds(each, value, false))) return true;
  }
  return false;
}

}  // namespace

struct Verdicts::Entry {
  struct Verdict {
    py::object decide;
    std::vector<py::object> constants;
    // The verdict, or the fields of a named tuple of that type. Empty unless it has been kept.
    std::vector<PyObject*> items{};
    py::object tuple_type{};
    int answers = 0;
  };

  unsigned class_version;
  PyObject* own;                  // the module's __dict__
  std::vector<Version> versions;  // of that first, since it keeps the others alive
  std::vector<std::pair<py::object, unsigned>> other_classes;
  std::vector<py::object> owned_objects;  // the other Python modules, and the constants in verdicts
  std::vector<Verdict> verdicts;

  bool is_current(py::handle module) const {
    const auto is_same = [](const auto& each) {
      return version_of_class(each.first) == each.second;
    };
    return class_version && version_of_class(py::type::handle_of(module)) == class_version &&
           dict_if_any(module).ptr() == own &&
           std::all_of(versions.begin(), versions.end(), std::mem_fn(&Version::is_current)) &&
           std::all_of(other_classes.begin(), other_classes.end(), is_same);
  }

  void keep(Verdict& known, py::handle verdict) {
    const auto will_last = [&](PyObject* each) { return is_constant(each) || holds(own, each); };
    std::vector<PyObject*> items{verdict.ptr()};
    if (!will_last(verdict.ptr())) {
      if (!PyTuple_Check(verdict.ptr())) return;
      PyObject** const fields = PySequence_Fast_ITEMS(verdict.ptr());
      items.assign(fields, fields + PyTuple_GET_SIZE(verdict.ptr()));
      if (!std::all_of(items.begin(), items.end(), will_last)) return;
      known.tuple_type = py::type::of(verdict);
    }
    for (PyObject* each : items) {
      if (is_constant(each)) owned_objects.push_back(owned(each));
    }
    known.items = items;
  }
};

std::shared_ptr<Verdicts::Entry> Verdicts::entry_for(py::handle module) {
  const auto found = by_module_.find(module.ptr());
  std::shared_ptr<Entry> entry = found == by_module_.end() ? nullptr : found->second;
  if (entry && entry->is_current(module)) return entry;
  const py::object owners = call(owners_for_, module), own = dict_if_any(module);
  entry = std::make_shared<Entry>();
  entry->class_version = version_of_class(py::type::handle_of(module));
  if ((entry->own = own.ptr())) entry->versions.push_back({own.ptr()});
  Py_ssize_t position = 0;
  for (PyObject *name, *each; own && PyDict_Next(own.ptr(), &position, &name, &each);) {
    if (PyDict_Check(each) && !unread_.contains(py::handle(name)))
      entry->versions.push_back({each});
  }
  for (const py::handle owner : owners) {
    if (PyModule_Check(owner.ptr())) {
      entry->owned_objects.push_back(owned(owner));
      entry->versions.push_back({PyModule_GetDict(owner.ptr())});
    } else if (const unsigned version = version_of_class(owner)) {
      entry->other_classes.emplace_back(owned(owner), version);
    } else {
      entry->class_version = 0;
    }
  }
  if (by_module_.size() >= kMostModules) std::exchange(by_module_, {});
  std::exchange(by_module_[module.ptr()], entry);  // the old one is freed after the change
  return entry;
}

py::object Verdicts::recall(PyObject* const* given, size_t count) {
  require(count >= 3, "wrong number of arguments");
  PyObject *const decide = given[0], *const only_if = given[1], *const module = given[2];
  const auto ask = [&](PyObject* function) {
    return checked(PyObject_Vectorcall(function, given + 2, count - 2, nullptr));
  };
  const std::shared_ptr<Entry> entry = entry_for(module);
  const auto is_same = [](py::handle known, py::handle other) {
    // An equal tuple will do too. Names and small numbers are the same object in each call.
    return known.is(other) ||
           (PyTuple_Check(other.ptr()) && is_constant(other.ptr()) && known.equal(other));
  };
  const auto is_it = [&](const Entry::Verdict& each) {
    return each.decide.ptr() == decide && std::equal(each.constants.begin(), each.constants.end(),
                                                     given + 3, given + count, is_same);
  };
  auto& verdicts = entry->verdicts;
  const size_t index = std::find_if(verdicts.begin(), verdicts.end(), is_it) - verdicts.begin();
  if (index == verdicts.size()) {
    if (index >= kMostVerdicts || !std::all_of(given + 3, given + count, is_constant)) {
      return ask(decide);
    }
    verdicts.push_back({owned(decide), {}});
    std::transform(given + 3, given + count, std::back_inserter(verdicts[index].constants), owned);
  }
  if (const Entry::Verdict& known = verdicts[index]; !known.items.empty()) {
    return known.tuple_type ? new_tuple(known.tuple_type, known.items.data(), known.items.size())
                            : owned(known.items[0]);
  }
  // Only the second answer is kept, which spares that work for a module that changes in each step.
  const py::object verdict = ask(decide);
  const bool keeps = verdicts[index].answers < 2 && ++verdicts[index].answers == 2;
  // Deciding may have changed the module, and so may another thread.
  if (keeps && (only_if == Py_None || is_true(ask(only_if))) && entry->is_current(module)) {
    entry->keep(verdicts[index], verdict);
  }
  return verdict;
}

}  // namespace bn::python
