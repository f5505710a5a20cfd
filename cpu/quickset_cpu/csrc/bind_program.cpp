// A program's buffers, and how it runs.
#include <map>

#include "mlx/transforms.h"
#include "program.h"
#include "threads.h"

namespace quickset {
namespace {

constexpr size_t kLine = 64;

Axes dense_strides(const Axes& shape) {
  Axes strides(shape.size(), 1);
  for (int axis = int(shape.size()) - 2; axis >= 0; --axis)
    strides[axis] = strides[axis + 1] * shape[axis + 1];
  return strides;
}

View dense_view(int buffer, const mx::Shape& shape, mx::Dtype dtype) {
  const Axes axes(shape.begin(), shape.end());
  return {buffer, 0, axes, dense_strides(axes), dtype};
}

bool is_dense(const View& v) {
  const Axes strides = dense_strides(v.shape);
  for (size_t axis = 0; axis < strides.size(); ++axis)
    if (v.shape[axis] != 1 && v.strides[axis] != strides[axis]) return false;
  return true;
}

// The inputs are q, k, v and any sinks, with the segments' rows end to end in each head.
void attend(const Buffers& in, Buffer out, std::span<const Segment> segments) {
  size_t first = 0;
  for (const auto& [a, keys, values] : segments) {
    store_slots(a, in[1] + first, keys);
    store_slots(a, in[2] + first, values);
    attention(a, in[0] + first, keys, values, optional_input(in, 3), out + first);
    first += a.rows * a.key_dim;
  }
}

Segment segment_of(Attention a, mx::Dtype dtype, const std::tuple<array, int>& tree,
                   const std::tuple<array, array, int>& history) {
  const auto& [parents, rows] = tree;
  const auto& [keys, values, past] = history;
  a.rows = rows, a.nodes = parents.size(), a.capacity = keys.shape(2), a.past = past;
  const bool is_packed = keys.dtype() == mx::int8;
  const int slot = is_packed ? packed_width(a.key_dim) : a.key_dim;
  require(keys.shape() == mx::Shape{1, a.kv_heads, a.capacity, slot} &&
              values.shape() == keys.shape() && values.dtype() == keys.dtype() &&
              (is_packed || keys.dtype() == dtype) && parents.dtype() == mx::int32 && past >= 0 &&
              rows > 0 && rows <= a.nodes && past + a.nodes <= a.capacity,
          "replay: the tree does not fit the cache");
  return {a};
}

}  // namespace

bool Program::add(const array& node) {
  const auto views = node.size() ? lower(node) : std::nullopt;
  if (!views) return false;
  for (size_t i = 0; const array& output : node.outputs())
    views_.emplace(output.id(), (*views)[i++]);
  return true;
}

View Program::view_of(const array& a) {
  if (!views_.contains(a.id())) {
    views_.emplace(a.id(), dense_view(buffers_.size(), a.shape(), a.dtype()));
    buffers_.push_back({Storage::input, inputs_.size()});
    inputs_.push_back(a);
  }
  return views_.at(a.id());
}

View Program::new_view(const mx::Shape& shape, mx::Dtype dtype) {
  size_t bytes = dtype.size();
  for (int length : shape) bytes *= length;
  buffers_.push_back({Storage::temporary, 0, bytes});
  return dense_view(buffers_.size() - 1, shape, dtype);
}

View Program::dense(const array& a) {
  const View view = view_of(a);
  if (is_dense(view)) return view;
  const View own = new_view(a.shape(), a.dtype());
  copy(view, own);
  return views_.at(a.id()) = own;
}

// Axes of length 1 come and go freely. Any other change needs a dense array.
View Program::reshaped(const array& a, const mx::Shape& shape) {
  View from = view_of(a), to = dense_view(from.buffer, shape, from.dtype);
  const auto longer = [](const Axes& shape) {
    std::vector<std::pair<int64_t, int>> axes;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      if (shape[axis] != 1) axes.emplace_back(shape[axis], axis);
    return axes;
  };
  const auto old_axes = longer(from.shape), new_axes = longer(to.shape);
  if (std::ranges::equal(old_axes, new_axes, [](auto x, auto y) { return x.first == y.first; })) {
    for (size_t i = 0; i < new_axes.size(); ++i)
      to.strides[new_axes[i].second] = from.strides[old_axes[i].second];
  } else {
    from = dense(a);
  }
  to.buffer = from.buffer, to.offset = from.offset;
  return to;
}

View Program::call(Body body, std::vector<View> in, const array& out) {
  const View view = new_view(out.shape(), out.dtype());
  calls_.push_back({std::move(body), std::move(in), {view}});
  return view;
}

void Program::copy(const View& from, const View& to) {
  const Loop loop(from.shape, to.strides, from.strides, from.strides);
  const int item = from.dtype.size();
  const auto body = [=](auto& in, auto& out) { copy_items(loop, item, in[0].data, out[0].data); };
  calls_.push_back({body, {from}, {to}});
}

std::vector<array> Program::finish(const std::vector<array>& results,
                                   const std::function<bool(const array&)>& is_constant) {
  for (const array& result : results) {
    const View view = view_of(result);
    Storage own{Storage::result, shapes_.size()};
    Storage& stored = buffers_[view.buffer];
    if (stored.kind == Storage::temporary && stored.bytes == result.nbytes() && is_dense(view)) {
      stored = own;  // so that it is computed in its place
    } else {
      buffers_.push_back(own);
      copy(view, dense_view(buffers_.size() - 1, result.shape(), result.dtype()));
    }
    shapes_.push_back(result.shape()), dtypes_.push_back(result.dtype());
  }
  place_temporaries();
  std::vector<array> varying;
  for (Storage& own : buffers_) {
    if (own.kind != Storage::input) continue;
    const array& a = inputs_[own.place];
    if (is_constant(a)) {
      own = {Storage::constant, constants_.size()};
      const bool is_ready = a.is_available() && a.flags().row_contiguous;
      constants_.push_back(is_ready ? a : mx::contiguous(a));
    } else {
      own.place = varying.size();
      varying.push_back(a);
    }
  }
  mx::eval(constants_);
  views_ = {}, inputs_ = {};
  return varying;
}

// Each takes the first gap that is free from its first use to its last, and so stays in the cache.
void Program::place_temporaries() {
  std::vector<size_t> last_use(buffers_.size());
  for (size_t i = 0; i < calls_.size(); ++i)
    for (const auto* views : {&calls_[i].in, &calls_[i].out})
      for (const View& view : *views) last_use[view.buffer] = i;
  std::map<size_t, int> live;  // by place
  std::vector<bool> is_placed(buffers_.size());
  for (size_t i = 0; i < calls_.size(); ++i) {
    std::erase_if(live, [&](auto entry) { return last_use[entry.second] < i; });
    for (const View& view : calls_[i].out) {
      Storage& own = buffers_[view.buffer];
      if (own.kind != Storage::temporary || is_placed[view.buffer]) continue;
      for (const auto& [place, other] : live)
        if (own.place + own.bytes + kLine > place)
          own.place = (place + buffers_[other].bytes) / kLine * kLine + kLine;
        else
          break;
      live[own.place] = view.buffer, is_placed[view.buffer] = true;
      scratch_bytes_ = std::max(scratch_bytes_, own.place + own.bytes);
    }
  }
}

void Program::run(const Buffers& in, const Buffer* out, std::span<const Segment> segments) const {
  static thread_local std::vector<char> memory;
  static thread_local Buffers from, to;
  char* temporaries = scratch(memory, scratch_bytes_);
  const auto find = [&](const View& view) -> Buffer {
    const auto [kind, place, bytes] = buffers_[view.buffer];
    char* data = kind == Storage::temporary  ? temporaries + place
                 : kind == Storage::constant ? buffer_of(constants_[place]).as<char>()
                 : kind == Storage::input    ? in[place].as<char>()
                                             : out[place].as<char>();
    return {data + view.offset * view.dtype.size(), dtype_of(view.dtype)};
  };
  for (const Call& call : calls_) {
    from.clear(), to.clear();
    std::ranges::transform(call.in, std::back_inserter(from), find);
    std::ranges::transform(call.out, std::back_inserter(to), find);
    call.body ? call.body(from, to) : attend(from, to[0], segments);
  }
}

std::vector<array> Program::launch(std::vector<Step> steps, std::vector<array> inputs,
                                   const Caches& caches) {
  std::vector<Segment> segments;
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  const size_t own = inputs.size(), count = caches.trees.size();
  for (const auto& [parents, rows] : caches.trees) inputs.push_back(parents);
  for (const auto& [program, sources] : steps) {
    shapes.insert(shapes.end(), program->shapes_.begin(), program->shapes_.end());
    dtypes.insert(dtypes.end(), program->dtypes_.begin(), program->dtypes_.end());
    if (!program->attention_) continue;
    int rows = 0;
    for (const auto& tree : caches.trees) {
      const auto& history = caches.histories.at(segments.size());
      segments.push_back(segment_of(*program->attention_, program->slot_type_, tree, history));
      inputs.insert(inputs.end(), {std::get<0>(history), std::get<1>(history)});
      rows += segments.back().shape.rows;
    }
    require(rows == program->attention_->head_rows,
            "replay: the trees have other rows than were recorded");
  }
  const size_t results = shapes.size(), updates = 2 * segments.size();
  auto body = [=, steps = std::move(steps), segments = std::move(segments)](
                  const Buffers& in, const Buffers& out) mutable {
    for (size_t i = 0; i < segments.size(); ++i) {
      segments[i].shape.parents = in[own + i % count].as<int32_t>();
      segments[i].keys = out[results + 2 * i], segments[i].values = out[results + 2 * i + 1];
    }
    const Buffer *to = out.data(), *previous = nullptr;
    std::span<const Segment> left(segments);
    Buffers from;
    for (const auto& [program, sources] : steps) {
      from.clear();
      for (int source : sources) from.push_back(source == kPrevious ? *previous : in[source]);
      const size_t attended = program->attention_ ? count : 0;
      program->run(from, to, left.first(attended));
      previous = to, to += program->shapes_.size(), left = left.subspan(attended);
    }
  };
  return launch_several("program", std::move(shapes), std::move(dtypes), inputs, std::move(body),
                        updates);
}

}  // namespace quickset
