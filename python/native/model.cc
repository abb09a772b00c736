#include "python/native/model.h"

#include <memory>
#include <span>
#include <vector>

#include "python/native/error.h"
#include "quire.h"

namespace quire::python {
namespace {

namespace nb = nanobind;

// A config's errors name its own fields, so they are not put in Python's terms as Check does.
std::unique_ptr<quire_model, void (*)(quire_model*)> Create(const char* name, nb::handle pairs,
                                                            const quire_model_options& options) {
  // The first field is there so that an empty config does not pass for a preset's null.
  std::vector<quire_field> fields = {{"", nullptr}};
  for (const nb::handle pair : pairs.is_none() ? nb::list() : nb::borrow<nb::list>(pairs)) {
    const nb::object value = pair[1];
    fields.push_back(
        {nb::cast<const char*>(pair[0]), value.is_none() ? nullptr : nb::cast<const char*>(value)});
  }
  quire_model* model = nullptr;
  quire_error error;
  const quire_status status = quire_model_create(name, pairs.is_none() ? nullptr : fields.data(),
                                                 fields.size(), &options, &model, &error);
  if (status != QUIRE_OK) throw Error(status, error.message);
  return {model, quire_model_destroy};
}

nb::tuple ReadModel(const char* name, nb::handle pairs, int32_t layers, int32_t tensor_parallel) {
  const auto model = Create(name, pairs, {sizeof(quire_model_options), layers, tensor_parallel});
  nb::list shapes;
  for (int32_t index = 0; index < quire_model_num_layers(model.get()); ++index) {
    quire_model_layer layer = {.struct_size = sizeof(layer)};
    Check(quire_model_get_layer, model.get(), index, &layer);
    shapes.append(nb::make_tuple(layer.query_heads, layer.kv_heads, layer.key_dim, layer.value_dim,
                                 layer.latent, layer.window_left, layer.scale, layer.soft_cap,
                                 layer.has_sinks, layer.keys_from, layer.chunk));
  }
  size_t count = 0;
  const int32_t* first = quire_model_placeholder_ids(model.get(), &count);
  nb::list ids;
  for (const int32_t id : std::span(first, count)) ids.append(id);
  return nb::make_tuple(shapes, ids, quire_model_describe(model.get()));
}

}  // namespace

void BindModel(nb::module_& module) {
  module.def("read_model", ReadModel, nb::arg("name"), nb::arg("fields").none(), nb::arg("layers"),
             nb::arg("tensor_parallel"));
  module.def("model_types", quire_model_types);
}

}  // namespace quire::python
