// The Python module, and the ops that take no weight matrix.
#include <algorithm>
#include <numeric>

#include "bind.h"

namespace quickset {
namespace {

array attention_op(const array& queries, const array& keys, const array& values,
                   const array& parents, int past, float scale, int window, const Optional& sinks,
                   float softcap, const Optional& reach) {
  require(queries.ndim() == 4 && keys.ndim() == 4 && queries.shape(0) == 1 && keys.shape(0) == 1 &&
              values.shape() == with_width(keys.shape(), values.shape(-1)),
          "attention: expected arrays of shape [1, heads, rows, dim]");
  const bool is_packed = keys.dtype() == mx::int8 && values.dtype() == mx::int8;
  const auto dim = [&](const array& a) { return is_packed ? packed_dim(a.shape(3)) : a.shape(3); };
  const Attention shape{.heads = queries.shape(1),
                        .kv_heads = keys.shape(1),
                        .key_dim = dim(keys),
                        .value_dim = dim(values),
                        .rows = queries.shape(2),
                        .head_rows = queries.shape(2),
                        .capacity = keys.shape(2),
                        .past = past,
                        .nodes = int(parents.size()),
                        .window = window,
                        .scale = scale,
                        .softcap = softcap};
  require(shape.heads % shape.kv_heads == 0 && queries.shape(3) == shape.key_dim,
          "attention: the queries do not fit the keys");
  require(past >= 0 && shape.rows <= shape.nodes && past + shape.nodes <= shape.capacity,
          "attention: the tree does not fit the cache");
  require(!sinks || sinks->size() == size_t(shape.heads), "attention: one sink per head");
  require(!reach || reach->size() == size_t(shape.rows), "attention: one reach per row");
  const mx::Dtype stored = is_packed ? mx::int8 : common_type(keys, values);
  const mx::Dtype dtype = mx::promote_types(floats(queries).dtype(), stored);
  std::vector<array> inputs{queries, mx::astype(keys, stored), mx::astype(values, stored),
                            mx::astype(parents, mx::int32)};
  const bool has_reach = reach.has_value();
  if (reach) inputs.push_back(mx::astype(*reach, mx::int32));
  return launch("attention", with_width(queries.shape(), shape.value_dim), dtype,
                with_optional(std::move(inputs), sinks, dtype),
                [=](const Buffers& in, const Buffers& out) {
                  Attention a = shape;
                  a.parents = in[3].as<int32_t>();
                  a.reach = has_reach ? in[4].as<int32_t>() : nullptr;
                  attention(a, in[0], in[1], in[2], optional_input(in, 4 + has_reach), out[0]);
                });
}

array pack_slots_op(const array& x) {
  const int slots = rows_of(x), dim = x.shape(-1);
  return launch("pack_slots", with_width(x.shape(), packed_width(dim)), mx::int8, {floats(x)},
                [=](auto& in, auto& out) { pack_slots(in[0], slots, dim, out[0]); });
}

array move_slots_op(const array& buffer, int start, const std::vector<int>& rows) {
  require(buffer.ndim() == 4 && buffer.shape(0) == 1,
          "move_slots: expected [1, heads, capacity, dim]");
  const int heads = buffer.shape(1), capacity = buffer.shape(2);
  const int bytes = buffer.shape(3) * buffer.itemsize();
  for (int i = 0; i < int(rows.size()); ++i)
    require(start >= 0 && rows[i] >= i && start + rows[i] < capacity,
            "move_slots: not a path in the buffer");
  const auto body = [=](const Buffers&, const Buffers& out) {
    move_slots({out[0].data, Dtype::i8}, heads, capacity, bytes, start, rows);
  };
  if (!buffer.is_available() || !buffer.is_donatable() || !buffer.flags().row_contiguous)
    return launch_several("move_slots", {}, {}, {buffer}, body, 1)[0];
  body({}, {buffer_of(buffer)});  // at once, since a node would cost more than the move
  return buffer;
}

array rope_op(const array& x, const array& positions, int dims, bool interleaved,
              std::optional<float> base, float scale, const Optional& periods) {
  require(x.ndim() >= 2 && positions.size() == size_t(x.shape(-2)), "rope: one position per row");
  require(dims > 0 && dims % 2 == 0 && dims <= x.shape(-1), "rope: wrong dims");
  require(periods ? periods->size() == size_t(dims / 2) : base.has_value(),
          "rope: needs a base, or one frequency per pair");
  const Rope shape{.heads = rows_of(x) / std::max(1, x.shape(-2)),
                   .rows = x.shape(-2),
                   .width = x.shape(-1),
                   .dims = dims,
                   .interleaved = interleaved,
                   .base = base.value_or(0),
                   .scale = scale};
  return launch("rope", x.shape(), x.dtype(),
                with_optional({floats(x), mx::astype(positions, mx::int32)}, periods, mx::float32),
                [=](const Buffers& in, const Buffers& out) {
                  Rope a = shape;
                  a.positions = in[1].as<int32_t>();
                  a.periods = optional_input(in, 2).as<float>();
                  rope(a, in[0], out[0]);
                });
}

array rms_norm_op(const array& x, const Optional& weight, float eps) {
  const int rows = rows_of(x), width = x.shape(-1);
  require(!weight || weight->size() == size_t(width), "rms_norm: the weight does not fit x");
  const mx::Dtype dtype = common_type(x, weight);
  return launch("rms_norm", x.shape(), dtype, with_optional({mx::astype(x, dtype)}, weight, dtype),
                [=](auto& in, auto& out) {
                  rms_norm(in[0], rows, width, optional_input(in, 1), eps, out[0]);
                });
}

array add_norm_op(const array& x, const array& y, const array& weight, const array& bias,
                  float eps) {
  const int rows = rows_of(x), width = x.shape(-1);
  require(y.shape() == x.shape() && weight.size() == size_t(width) && bias.size() == size_t(width),
          "add_norm: the shapes do not fit");
  const mx::Dtype dtype = mx::promote_types(common_type(x, y), common_type(weight, bias));
  std::vector<array> inputs{x, y, weight, bias};
  for (array& input : inputs) input = mx::astype(input, dtype);
  return launch("add_norm", x.shape(), dtype, inputs, [=](auto& in, auto& out) {
    add_norm(in[0], in[1], rows, width, in[2], in[3], eps, out[0]);
  });
}

array gelu_op(const array& x, bool tanh) {
  const int rows = rows_of(x), width = x.shape(-1);
  return launch("gelu", x.shape(), x.dtype(), {floats(x)},
                [=](auto& in, auto& out) { gelu(in[0], rows, width, tanh, out[0]); });
}

array attend_texts_op(const array& queries, const array& keys, const array& values,
                      const std::vector<int>& lengths, int heads) {
  require(queries.ndim() == 2 && keys.shape() == queries.shape() &&
              values.shape() == queries.shape() && heads > 0 && queries.shape(1) % heads == 0,
          "attend_texts: expected arrays of shape [rows, heads * dim]");
  require(std::ranges::all_of(lengths, [](int length) { return length > 0; }) &&
              std::accumulate(lengths.begin(), lengths.end(), int64_t{}) == queries.shape(0),
          "attend_texts: the lengths do not add up to the rows");
  const int dim = queries.shape(1) / heads;
  return launch("attend_texts", queries.shape(), queries.dtype(),
                {floats(queries), floats(keys), floats(values)}, [=](auto& in, auto& out) {
                  attend_texts(lengths, heads, dim, in[0], in[1], in[2], out[0]);
                });
}

array swiglu_op(const array& gate, const array& x) {
  const mx::Dtype dtype = common_type(gate, x);
  std::vector<array> inputs = mx::broadcast_arrays({mx::astype(gate, dtype), mx::astype(x, dtype)});
  const size_t size = inputs[0].size();
  return launch("swiglu", inputs[0].shape(), dtype, inputs,
                [=](auto& in, auto& out) { swiglu(in[0], in[1], size, out[0]); });
}

array convolve_op(const array& x, const array& history, const array& weight, const Optional& bias,
                  const array& parents) {
  require(x.ndim() == 2 && weight.ndim() == 2, "convolve: x and the weight must be matrices");
  const int nodes = x.shape(0), channels = x.shape(1), kernel_size = weight.shape(1);
  require(weight.shape(0) == channels && history.shape() == mx::Shape{kernel_size - 1, channels} &&
              parents.size() == size_t(nodes) && (!bias || bias->size() == size_t(channels)),
          "convolve: the shapes do not fit");
  std::vector<array> inputs{floats(x), mx::astype(history, x.dtype()), floats(weight),
                            mx::astype(parents, mx::int32)};
  return launch("convolve", x.shape(), x.dtype(), with_optional(std::move(inputs), bias, x.dtype()),
                [=](const Buffers& in, const Buffers& out) {
                  convolve(in[0], in[1], in[2], optional_input(in, 4), in[3].as<int32_t>(), nodes,
                           channels, kernel_size, out[0]);
                });
}

// `pending` is g, u, k, path and `tree` is g, v, k, parents, q, and perhaps beta. Either may be
// empty. Returns y and u if there is a tree, and then the folded state.
std::vector<array> recur_op(const array& state, const std::vector<array>& pending,
                            const std::vector<array>& tree) {
  require(state.ndim() == 3 && pending.size() % 4 == 0 && (tree.empty() || tree.size() >= 5) &&
              pending.size() + tree.size() > 0,
          "recur: wrong arguments");
  const array& some_keys = (tree.empty() ? pending : tree)[2];
  const Recurrence shape{.heads = state.shape(0),
                         .key_heads = some_keys.shape(1),
                         .value_dim = state.shape(1),
                         .key_dim = state.shape(2),
                         .path_length = pending.empty() ? 0 : int(pending[3].size()),
                         .nodes = tree.empty() ? 0 : int(tree[3].size())};
  std::vector<array> inputs;
  for (const std::vector<array>& r : {pending, tree}) {
    if (r.empty()) continue;
    const int nodes = r[0].shape(0);
    require(r[0].shape() == mx::Shape{nodes, shape.heads} &&
                r[1].shape() == mx::Shape{nodes, shape.heads, shape.value_dim} &&
                r[2].shape() == mx::Shape{nodes, shape.key_heads, shape.key_dim} &&
                shape.heads % shape.key_heads == 0,
            "recur: the records do not fit the state");
    inputs.insert(inputs.end(), {mx::astype(r[0], mx::float32), mx::astype(r[1], mx::float32),
                                 floats(r[2]), mx::astype(r[3], mx::int32)});
  }
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  if (!tree.empty()) {
    require(tree[0].shape(0) == shape.nodes && tree[4].shape() == tree[2].shape() &&
                (tree.size() == 5 || tree[5].shape() == tree[0].shape()),
            "recur: q, beta or the parents do not fit the tree");
    inputs.push_back(floats(tree[4]));
    if (tree.size() > 5) inputs.push_back(mx::astype(tree[5], mx::float32));
    shapes.insert(shapes.end(), 2, tree[1].shape());
    dtypes.insert(dtypes.end(), {tree[4].dtype(), mx::float32});
  }
  inputs.push_back(mx::astype(state, mx::float32));
  const size_t t = pending.size();
  const bool has_beta = tree.size() > 5;
  const auto body = [=](const Buffers& in, const Buffers& out) {
    const auto records = [&](size_t i) {
      return Records{in[i].as<float>(), in[i + 1].as<float>(), in[i + 2]};
    };
    Recurrence a = shape;
    if (a.path_length) a.pending = records(0), a.path = in[3].as<int32_t>();
    if (a.nodes) a.tree = records(t), a.parents = in[t + 3].as<int32_t>(), a.q = in[t + 4];
    if (has_beta) a.beta = in[t + 5].as<float>();
    recur(a, out.back().as<float>(), out[0], optional_input(out, 1).as<float>());
  };
  return launch_several("recur", shapes, dtypes, inputs, body, 1);
}

array perturb_op(const array& logits, const array& keys, float temperature, int top_k, float top_p,
                 float min_p) {
  const int rows = rows_of(logits), vocab = logits.shape(-1);
  require(keys.dtype() == mx::uint32 && keys.size() == 2 * size_t(rows),
          "perturb: two 32-bit words of key per row");
  require(temperature > 0 && top_k >= 0, "perturb: temperature or top_k out of range");
  return launch("perturb", logits.shape(), mx::float32, {floats(logits), keys},
                [=](const Buffers& in, const Buffers& out) {
                  perturb(in[0], rows, vocab, in[1].as<uint32_t>(),
                          {temperature, top_k, top_p, min_p}, out[0].as<float>());
                });
}

std::vector<array> top_op(const array& scores, int count) {
  const int rows = rows_of(scores), vocab = scores.shape(-1);
  require(count > 0 && count <= vocab, "top: count out of range");
  const mx::Shape shape = with_width(scores.shape(), count);
  return launch_several("top", {shape, shape}, {mx::int32, mx::float32}, {floats(scores)},
                        [=](const Buffers& in, const Buffers& out) {
                          top(in[0], rows, vocab, count, out[0].as<int32_t>(), out[1].as<float>());
                        });
}

}  // namespace
}  // namespace quickset

NB_MODULE(quickset_native, m) {
  using namespace quickset;
  using namespace nanobind::literals;
  m.def("instruction_set", instruction_set);
  m.def("start_threads", start_threads);
  bind_matrices(m);
  bind_tapes(m);
  m.def("attention", attention_op, "queries"_a, "keys"_a, "values"_a, "parents"_a, "past"_a,
        "scale"_a, "window"_a, "sinks"_a.none(), "softcap"_a = 0.0f, "reach"_a = nanobind::none());
  m.def("move_slots", move_slots_op);
  m.def("pack_slots", pack_slots_op);
  m.def("rope", rope_op, "x"_a, "positions"_a, "dims"_a, "traditional"_a, "base"_a.none(),
        "scale"_a, "freqs"_a.none());
  m.def("rms_norm", rms_norm_op, "x"_a, "weight"_a.none(), "eps"_a);
  m.def("add_norm", add_norm_op);
  m.def("gelu", gelu_op, "x"_a, "tanh"_a = false);
  m.def("attend_texts", attend_texts_op);
  m.def("swiglu", swiglu_op);
  m.def("convolve", convolve_op, "x"_a, "history"_a, "weight"_a, "bias"_a.none(), "parents"_a);
  m.def("recur", recur_op);
  m.def("perturb", perturb_op);
  m.def("top", top_op);
}
