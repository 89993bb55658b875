// SPDX-License-Identifier: MIT
// shardwright._native, which is private to the package. _native.pyi has its signatures.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <shardwright/layout/parse.hpp>
#include <shardwright/processes.hpp>

#include "calls.hpp"
#include "tokens.hpp"

namespace nb = nanobind;

namespace shardwright::python {
namespace {

using detail::Timeout;
using detail::processes::SegmentName;
using Extents = std::vector<std::int64_t>;
using Address = std::uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

std::byte* memory_at(Address address) { return reinterpret_cast<std::byte*>(address); }
Limit limit_of(std::int64_t milliseconds) { return milliseconds > 0 ? Limit(milliseconds) : Limit(); }
const Element& element_at(std::size_t number) { return elements[std::min(number, std::size(elements) - 1)]; }

/// The classes are those of _errors.py. An exception from a signal handler is set already, and stays.
void raise_in_python(const std::exception_ptr& thrown, void*) {
  const auto raise = [](const char* name, const Error& error) {
    if (PyErr_Occurred() != nullptr) return;
    nb::object words = nb::steal(
        PyUnicode_DecodeUTF8(error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
    for (const auto& [in_cpp, in_python] :
         {std::pair<const char*, const char*>{"Options::timeout", "the timeout of the group"},
          {"moe::Config", "Router"},
          {"Config::", ""}})
      words = words.attr("replace")(in_cpp, in_python);
    PyErr_SetObject(nb::module_::import_("shardwright._errors").attr(name).ptr(), words.ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const ShapeError& error) {
    raise("ShapeError", error);
  } catch (const UsageError& error) {
    raise("UsageError", error);
  } catch (const LimitError& error) {
    raise("LimitError", error);
  } catch (const MismatchError& error) {
    raise("MismatchError", error);
  } catch (const TimeoutError& error) {
    raise("TimeoutError", error);
  } catch (const PeerError& error) {
    raise("PeerError", error);
  } catch (const Error& error) {
    raise("BackendError", error);
  }
}

/// It keeps the memory alive.
struct BorrowedArray : Array {
  nb::ndarray<nb::ro> owner;
};

BorrowedArray borrow(nb::handle given, const std::string& name, bool is_written) {
  BorrowedArray array;
  if (!nb::try_cast(given, array.owner, false))
    detail::fail<UsageError>({name, " is a ", nb::inst_name(given).c_str(),
                              " that cannot be read through DLPack. It must be an array of numbers, in the "
                              "machine's byte order."});
  const auto& owner = array.owner;
  if (owner.device_type() != nb::device::cpu::value)
    detail::fail<UsageError>({name, " is not in the host's memory. This package moves CPU arrays only."});
  if (nb::ndarray<> writable; is_written && !nb::try_cast(given, writable, false))
    detail::fail<UsageError>({name, " is read-only."});
  const auto* const found = std::ranges::find_if(elements, [type = owner.dtype()](const Element& element) {
    return element.dlpack_code == type.code && 8 * element.type.bytes == type.bits && type.lanes == 1;
  });
  if (found == std::end(elements))
    detail::fail<UsageError>({name, " has an element type that this package does not know."});
  array.data = static_cast<std::byte*>(const_cast<void*>(owner.data()));
  array.element = found;
  array.shape.assign(owner.shape_ptr(), owner.shape_ptr() + owner.ndim());
  array.strides.assign(owner.stride_ptr(), owner.stride_ptr() + owner.ndim());
  return array;
}

void add_arrays(nb::module_& module) {
  nb::dict numbers;
  for (const Element& element : elements) numbers[element.name] = &element - elements.data();
  module.attr("ELEMENTS") = numbers;

  nb::class_<BorrowedArray>(module, "Array", nb::class_<Array>(module, "ArrayBase"))
      .def("__init__", [](BorrowedArray* self, nb::handle given, const std::string& name,
                          bool is_written) { ::new (self) BorrowedArray(borrow(given, name, is_written)); })
      .def_prop_ro("dtype", [](const BorrowedArray& array) { return array.element->name; });
}

void add_groups(nb::module_& module) {
  const auto message_in = [](std::span<std::byte> (Relay::*next)()) {
    return [next](Relay& relay) -> nb::object {
      const std::span<std::byte> bytes = [&] {
        const nb::gil_scoped_release released;
        return (relay.*next)();
      }();
      if (bytes.empty()) return nb::none();
      return nb::steal(
          PyMemoryView_FromMemory(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes), PyBUF_WRITE));
    };
  };
  nb::class_<Relay>(module, "Relay")
      .def("next_to_send", message_in(&Relay::next_to_send))
      .def("next_to_receive", message_in(&Relay::next_to_receive))
      .def("lose_peer", &Relay::lose_peer);

  nb::class_<Group>(module, "Group")
      .def_prop_ro("rank", [](const Group& group) { return group.channel->rank(); })
      .def_prop_ro("size", [](const Group& group) { return group.channel->size(); })
      .def("relay", [](const Group& group, int peer) { return group.channel->relays->relay(peer); })
      .def("open", &Group::open, WithoutGil())
      .def("keep_going", &Group::keep_going)
      .def("close", &Group::close, WithoutGil())
      .def("skip_call", [](Group& group) {
        group.use([](const Device& mesh) { return mesh.backend().skip_call(), true; });
      });

  const auto make = [](auto kind, int rank, int ranks, std::int64_t milliseconds, const auto&... gather) {
    detail::processes::check_ranks(rank, ranks);
    return std::make_shared<Group>(
        std::make_shared<Channel>(kind, rank, ranks, Timeout(milliseconds), gather...));
  };
  module.def(
      "group_by_name",
      [make](const std::string& name, int rank, int ranks, std::int64_t milliseconds) {
        return make(std::in_place_type<LocalChannel>, rank, ranks, milliseconds, [&](const SegmentName& own) {
          return detail::processes::Meeting(name, rank, ranks, own, Timeout(milliseconds), is_interrupted)
              .gather();
        });
      },
      WithoutGil());
  module.def("group_by_gather", [make](const std::function<nb::bytes(nb::bytes)>& all_gather, int rank,
                                       int ranks, std::int64_t milliseconds) {
    return make(std::in_place_type<LocalChannel>, rank, ranks, milliseconds, [&](const SegmentName& own) {
      const nb::bytes joined = all_gather(nb::bytes(&own, sizeof(own)));
      detail::List<SegmentName> all;
      all.grow_to(ranks);
      std::memcpy(all.begin(), joined.data(), std::min(joined.size(), all.all().size_bytes()));
      return all;
    });
  });
  module.def("group_by_relays", [make](int rank, int ranks, std::int64_t milliseconds) {
    return make(std::in_place_type<RelayChannel>, rank, ranks, milliseconds);
  });
  module.def("host", [] { return detail::processes::Segment(0, 1).name().host; });
  module.def("from_environment", [] {
    const processes::Rendezvous found = processes::from_environment();
    return nb::make_tuple(found.name, found.rank, found.size);
  });
}

/// `start(mesh, arguments...)` as a function that takes the group, and what its Request must keep alive,
/// first.
template <class... Argument>
void add_start(nb::module_& module, const char* name, Started (*start)(const Device&, Argument...)) {
  module.def(
      name,
      [start](std::shared_ptr<Group> group, nb::handle, Argument... arguments) {
        const nb::gil_scoped_release released;
        return new Request(std::move(group), [&](const Device& mesh) { return start(mesh, arguments...); });
      },
      nb::keep_alive<0, 2>());
}

void add_calls(nb::module_& module) {
  using detail::Op;
  nb::enum_<Op>(module, "Op")
      .value("none", Op::none)
      .value("sum", Op::sum)
      .value("avg", Op::avg)
      .value("max", Op::max)
      .value("min", Op::min)
      .value("product", Op::product);
  nb::enum_<Pattern>(module, "Pattern")
      .value("all_reduce", Pattern::all_reduce)
      .value("all_gather", Pattern::all_gather)
      .value("reduce_scatter", Pattern::reduce_scatter)
      .value("broadcast", Pattern::broadcast)
      .value("reduce", Pattern::reduce)
      .value("gather", Pattern::gather)
      .value("scatter", Pattern::scatter);
  nb::class_<Request>(module, "Request")
      .def("test", &Request::test, WithoutGil())
      .def(
          "wait", [](Request& request, std::int64_t limit) { return request.wait(limit_of(limit)); },
          WithoutGil())
      .def_prop_ro("sender", &Request::sender);

  add_start(
      module, "start_collective",
      +[](const Device& mesh, Pattern pattern, Op op, int root, std::size_t element, Address input,
          Address output, Index count, std::int64_t limit) {
        return start_collective(mesh, pattern, op, root,
                                {element_at(element), memory_at(input), memory_at(output)}, count,
                                limit_of(limit));
      });
  add_start(
      module, "start_all_to_all",
      +[](const Device& mesh, std::size_t element, Address input, const Extents& sent, Address output,
          const Extents& received, std::int64_t limit) {
        return start_all_to_all(mesh, {element_at(element), memory_at(input), memory_at(output)}, sent,
                                received, limit_of(limit));
      });
  add_start(
      module, "start_barrier",
      +[](const Device& mesh, std::int64_t limit) { return start_barrier(mesh, limit_of(limit)); });
  add_start(
      module, "start_message",
      +[](const Device& mesh, bool incoming, int peer, int tag, Address data, Index bytes,
          std::int64_t limit) {
        return start_message(mesh, incoming, peer, tag, memory_at(data), bytes, limit_of(limit));
      });
}

std::vector<DynView> views_of(const std::vector<const Array*>& arrays) {
  std::vector<DynView> views;
  views.reserve(arrays.size());
  for (const Array* array : arrays)
    views.push_back(array == nullptr
                        ? DynView()
                        : DynView(array->data, array->element->value(), array->shape, array->strides));
  return views;
}

void add_reshards(nb::module_& module) {
  nb::class_<DynLayout>(module, "Layout")
      .def("__init__",
           [](DynLayout* self, const Extents& mesh, const std::string& placements,
              const std::vector<int>& ranks) {
             ::new (self) DynLayout(parse_layout(mesh, placements, ranks));
           })
      .def("__str__", [](const DynLayout& layout) { return to_string(layout); })
      .def_prop_ro("ranks", [](const DynLayout& layout) { return detail::Inside::of(layout).ranks; })
      .def("local_shape", &DynLayout::local_shape)
      .def("local_indices", [](const DynLayout& layout, const Extents& shape, int rank, int dim) {
        Extents indices;
        for (const HeldRun& held : layout.local_runs(shape, rank, dim))
          for (Index block = 0; block < held.global.count; ++block)
            for (Index within = 0; within < held.global.length; ++within)
              indices.push_back(held.global.start + block * held.global.stride + within);
        std::ranges::sort(indices);
        return indices;
      });

  nb::class_<ReshardList>(module, "ReshardList")
      .def(nb::init<>())
      .def("add",
           [](ReshardList& list, const std::string& name, int dim, std::size_t element,
              const std::vector<std::pair<Extents, const DynLayout*>>& sources, const DynLayout& to,
              std::size_t arrives_as) {
             std::vector<ReshardList::Source> each;
             each.reserve(sources.size());
             for (const auto& [shape, layout] : sources) each.push_back({shape, *layout});
             list.add_fused(name, dim, element_at(element).value(), each, to, element_at(arrives_as).value());
           })
      .def("explain", explain, WithoutGil());

  nb::class_<Reshard>(module, "Reshard")
      .def(nb::init<std::shared_ptr<Group>, const ReshardList&>(), WithoutGil())
      .def(
          "run",
          [](Reshard& reshard, const std::vector<const Array*>& inputs,
             const std::vector<const Array*>& outputs) { reshard.run(views_of(inputs), views_of(outputs)); },
          nb::arg().none(), nb::arg().none(), WithoutGil());
}

void add_tokens(nb::module_& module) {
  nb::enum_<moe::Keep>(module, "Keep")
      .value("all", moe::Keep::all)
      .value("first", moe::Keep::first)
      .value("heaviest", moe::Keep::heaviest);
  nb::class_<Router>(module, "Router")
      .def(
          "__init__",
          [](Router* self, std::shared_ptr<Group> group, int experts, int top_k, Index max_tokens,
             Index max_row_bytes, moe::Keep keep, Index capacity, std::vector<std::vector<int>> holders) {
            ::new (self) Router(std::move(group), {.experts = experts,
                                                   .top_k = top_k,
                                                   .max_tokens = max_tokens,
                                                   .max_row_bytes = max_row_bytes,
                                                   .keep = keep,
                                                   .capacity = capacity,
                                                   .holders = std::move(holders)});
          },
          WithoutGil())
      .def_prop_ro("local_experts", &Router::local_experts)
      .def("route", &Router::route, nb::arg(), nb::arg().none(), WithoutGil())
      .def("dispatch", &Router::dispatch, WithoutGil())
      .def("combine", &Router::combine, WithoutGil())
      .def("dispatch_backward", &Router::dispatch_backward, WithoutGil())
      .def("combine_backward", &Router::combine_backward, WithoutGil());

  module.def(
      "sample_kept",
      [](std::uint64_t seed, Index step, Index first_row, Index first_layer, Index length,
         const Array& indices) { sample_kept({seed, step, first_row, first_layer}, length, indices); },
      WithoutGil());
  module.def("gather_kept", gather_kept, WithoutGil());
  module.def("gather_kept_backward", gather_kept_backward, WithoutGil());
  module.def("scatter_kept", scatter_kept, WithoutGil());
  module.def("scatter_kept_backward", scatter_kept_backward, WithoutGil());
}

}  // namespace
}  // namespace shardwright::python

NB_MODULE(_native, module) {
  using namespace shardwright::python;
  nb::set_leak_warnings(false);  // PyTorch keeps its groups beyond the interpreter's end
  nb::register_exception_translator(raise_in_python);
  add_arrays(module);
  add_groups(module);
  add_calls(module);
  add_reshards(module);
  add_tokens(module);
}
