// Which kernel calls stand for each kind of MLX's nodes.
//
// Whether a node is taken must not depend on the number of rows, since ours and MLX's round
// differently.
#include <map>

#include "program.h"

namespace quickset {
namespace {

const std::map<std::string_view, Op> kElementwise{{"AsType", Op::convert},
                                                  {"Negative", Op::negative},
                                                  {"Abs", Op::abs},
                                                  {"Square", Op::square},
                                                  {"Sqrt", Op::sqrt},
                                                  {"Rsqrt", Op::rsqrt},
                                                  {"Exp", Op::exp},
                                                  {"Tanh", Op::tanh},
                                                  {"Sigmoid", Op::sigmoid},
                                                  {"Add", Op::add},
                                                  {"Subtract", Op::subtract},
                                                  {"Multiply", Op::multiply},
                                                  {"Divide", Op::divide},
                                                  {"Maximum", Op::maximum},
                                                  {"Minimum", Op::minimum},
                                                  {"Power", Op::power},
                                                  {"LogAddExp", Op::log_add_exp}};

bool is_float(const array& a) {
  return a.dtype() == mx::bfloat16 || a.dtype() == mx::float16 || a.dtype() == mx::float32;
}

bool is_index(const array& a) { return a.dtype() == mx::int32 || a.dtype() == mx::uint32; }

bool is_kind(const array& node, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, node.primitive().name());
}

template <class Kind>
auto state_of(const array& node) {
  return static_cast<const Kind&>(node.primitive()).state();
}

}  // namespace

std::optional<std::vector<View>> Program::lower(const array& node) {
  const std::vector<array>& in = node.inputs();
  if (std::ranges::any_of(in, [](const array& a) { return !a.size(); })) return std::nullopt;
  std::vector<View> views;
  if (const auto* kernel = dynamic_cast<const Kernel*>(&node.primitive())) {
    if (!kernel->is_pure()) return std::nullopt;
    if (kernel->matmul) return std::vector{lower_matmul(node, *kernel->matmul)};
    Call call{kernel->body()};
    for (const array& a : in) call.in.push_back(dense(a));
    for (const array& a : node.outputs()) call.out.push_back(new_view(a.shape(), a.dtype()));
    return calls_.emplace_back(std::move(call)).out;
  }
  if (const auto* attend = dynamic_cast<const Attend*>(&node.primitive())) {
    require(!attention_, "record: a program attends only once");
    attention_ = attend->shape, slot_type_ = node.dtype();
    for (const array& a : in) views.push_back(dense(a));
    return std::vector{call({}, views, node)};
  }
  if (is_kind(node, {"Split"})) {
    const int axis = state_of<mx::Split>(node).second;
    View part = view_of(in[0]);
    for (const array& a : node.outputs()) {
      part.shape[axis] = a.shape(axis);
      views.push_back(part);
      part.offset += a.shape(axis) * part.strides[axis];
    }
    return views;
  }
  for (const auto lower : {&Program::lower_view, &Program::lower_floats, &Program::lower_take})
    if (const auto view = (this->*lower)(node)) return std::vector{*view};
  return std::nullopt;
}

// Products of the same rows become one call, which stages the rows once and shares all panels out.
View Program::lower_matmul(const array& node, Matmul product) {
  const std::vector<array>& in = node.inputs();
  const bool has_bias = in.size() > (product.fan ? 3 : 2);
  const View x = dense(in[0]), experts = product.fan ? dense(in[2]) : x;
  const View storage = view_of(in[1]), bias = has_bias ? dense(in.back()) : storage;
  const bool is_early = buffers_[bias.buffer].kind == Storage::input;
  auto shared = std::ranges::find_if(calls_, [&](const Call& other) {
    return is_early && !other.weights.empty() && other.in[0] == x && other.in[1] == experts &&
           other.weights[0].first.experts == product.weight.experts;
  });
  Call& call = shared != calls_.end() ? *shared : calls_.emplace_back(Call{{}, {x, experts}});
  call.weights.emplace_back(product.weight, has_bias ? call.in.size() + 1 : 0);
  call.in.insert(call.in.end(), {storage, bias});
  call.out.push_back(new_view(node.shape(), node.dtype()));
  call.body = [product, weights = call.weights](const Buffers& in, const Buffers& out) {
    std::vector<Projection> projections;
    projections.reserve(weights.size());
    for (const auto& [w, bias] : weights)
      projections.push_back({w, bias ? in[bias] : Buffer{}, out[projections.size()]});
    const Routing routing{in[1].as<int32_t>(), product.fan};
    matmul(in[0], product.rows, projections, product.fan ? routing : Routing{});
  };
  return call.out.back();
}

// The nodes that only move items, of any type.
std::optional<View> Program::lower_view(const array& node) {
  const std::vector<array>& in = node.inputs();
  if (is_kind(node, {"Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze"}))
    return reshaped(in[0], node.shape());
  if (is_kind(node, {"Concatenate"})) {
    const int axis = state_of<mx::Concatenate>(node);
    View whole = new_view(node.shape(), node.dtype()), part = whole;
    for (const array& a : in) {
      copy(view_of(a), part);
      part.offset += a.shape(axis) * part.strides[axis];
    }
    return whole;
  }
  const bool is_same = is_kind(node, {"StopGradient", "Contiguous", "Copy", "Full"}) ||
                       (is_kind(node, {"AsType"}) && is_index(node) && is_index(in[0]));
  if (!is_same && !is_kind(node, {"Broadcast", "Transpose", "Slice"})) return std::nullopt;
  const View from = view_of(in[0]);
  View to{from.buffer, from.offset, Axes(node.shape().begin(), node.shape().end()), from.strides,
          node.dtype()};
  if (is_kind(node, {"Broadcast"})) {
    for (size_t axis = 0; axis < from.shape.size(); ++axis)
      if (from.shape[axis] == 1) to.strides[axis] = 0;
    to.strides.insert(to.strides.begin(), to.shape.size() - from.shape.size(), 0);
  } else if (is_kind(node, {"Transpose"})) {
    for (size_t i = 0; const int axis : state_of<mx::Transpose>(node))
      to.strides[i++] = from.strides[axis];
  } else if (is_kind(node, {"Slice"})) {
    const auto [starts, ends, steps] = state_of<mx::Slice>(node);
    for (size_t axis = 0; axis < starts.size(); ++axis)
      to.offset += starts[axis] * from.strides[axis], to.strides[axis] *= steps[axis];
  }
  return to;
}

std::optional<View> Program::lower_floats(const array& node) {
  const std::vector<array>& in = node.inputs();
  if (in.empty() || !std::ranges::all_of(in, is_float)) return std::nullopt;
  const auto found = kElementwise.find(node.primitive().name());
  if (found != kElementwise.end() && is_float(node)) {
    const View a = view_of(in[0]), b = view_of(in.back());
    const View out = new_view(node.shape(), node.dtype());
    const Loop loop(out.shape, out.strides, a.strides, b.strides);
    const Op op = found->second;
    const auto body = [=](auto& in, auto& out) { elementwise(op, loop, in[0], in[1], out[0]); };
    calls_.push_back({body, {a, b}, {out}});
    return out;
  }
  if (!in[0].ndim()) return std::nullopt;
  const int last = in[0].ndim() - 1, rows = rows_of(in[0]), width = in[0].shape(-1);
  if (is_kind(node, {"Matmul"}) && in[1].size() == size_t(width) * node.shape(-1)) {
    View weight = view_of(in[1]);
    const int outputs = node.shape(-1);
    if (weight.strides.end()[-2] != 1 || weight.strides.back() != width) return std::nullopt;
    return call([=](auto& in, auto& out) { dot_rows(in[0], rows, width, in[1], outputs, out[0]); },
                {dense(in[0]), weight}, node);
  }
  if (is_kind(node, {"Softmax"}))
    return call([=](auto& in, auto& out) { softmax(in[0], rows, width, out[0]); }, {dense(in[0])},
                node);
  if (is_kind(node, {"Sum"}) && state_of<mx::Reduce>(node).second.size() == 1) {
    const int axis = state_of<mx::Reduce>(node).second[0], count = in[0].shape(axis);
    int inner = 1;
    for (int later = axis + 1; later <= last; ++later) inner *= in[0].shape(later);
    const int outer = node.size() / inner;
    return call([=](auto& in, auto& out) { sum_axis(in[0], outer, count, inner, out[0]); },
                {dense(in[0])}, node);
  }
  // A full sort is one of the orders that a partition may have.
  if ((is_kind(node, {"ArgPartition"}) && state_of<mx::ArgPartition>(node).second == last) ||
      (is_kind(node, {"ArgSort"}) && state_of<mx::ArgSort>(node) == last)) {
    const auto body = [=](const Buffers& in, const Buffers& out) {
      argsort(in[0], rows, width, out[0].as<uint32_t>());
    };
    return call(body, {dense(in[0])}, node);
  }
  return std::nullopt;
}

// Picks along the last axis, as of a router's scores, or whole rows, as of the experts' biases.
std::optional<View> Program::lower_take(const array& node) {
  const std::vector<array>& in = node.inputs();
  if (in.size() != 2 || !in[0].ndim() || !is_index(in[1])) return std::nullopt;
  int rows, width, count;
  if (is_kind(node, {"GatherAxis"}) && state_of<mx::GatherAxis>(node) == int(node.ndim()) - 1) {
    rows = rows_of(in[0]), width = in[0].shape(-1), count = node.shape(-1);
  } else if (is_kind(node, {"Gather"})) {
    mx::Shape row = in[0].shape();
    rows = 1, width = std::exchange(row[0], 1), count = in[1].size();
    if (state_of<mx::Gather>(node) != std::pair{std::vector{0}, row}) return std::nullopt;
  } else {
    return std::nullopt;
  }
  const size_t item = in[0].nbytes() / rows / width;
  const auto body = [=](const Buffers& in, const Buffers& out) {
    take(in[0].data, rows, width, item, in[1].as<int32_t>(), count, out[0].data);
  };
  return call(body, {dense(in[0]), dense(in[1])}, node);
}

}  // namespace quickset
