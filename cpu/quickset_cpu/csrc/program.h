// A stretch of MLX's graph as a list of kernel calls, which then runs as a single node.
#pragma once

#include <unordered_map>

#include "bind.h"
#include "glue.h"

namespace quickset {

// An array within one of a program's buffers. Transposing, slicing or broadcasting it runs nothing.
struct View {
  int buffer;
  int64_t offset;
  Axes shape, strides;
  mx::Dtype dtype;
};

// A node that exists only to be recorded.
class StandIn : public mx::UnaryPrimitive {
 public:
  StandIn() : UnaryPrimitive(mx::default_stream(mx::Device::cpu)) {}
  const char* name() const override { return "StandIn"; }
  void eval_cpu(const std::vector<array>&, array&) override {
    throw std::invalid_argument("a value was read while its graph was being recorded");
  }
  void eval_gpu(const std::vector<array>& in, array& out) override { eval_cpu(in, out); }
};

// Stores keys and values in the caches of a replay, and attends. It takes q, k, v and any sinks.
struct Attend : StandIn {
  Attention shape;  // without what differs by sequence
};

// One sequence's share of a replay: its tree's parents, its rows, its keys, its values, its past.
using Cached = std::tuple<array, int, array, array, int>;

class Program {
 public:
  // Adds the calls for a node of the graph. Returns false, and adds none, for a kind that we lack.
  bool add(const array& node);

  // Ends the program, with these results. Returns the arrays that it takes from outside.
  std::vector<array> finish(const std::vector<array>& results);

  // Makes the node that runs a finished program on other arrays of the same shapes. If it attends,
  // each cache's keys and values follow its results, with the new rows in them.
  static std::vector<array> launch(const std::shared_ptr<const Program>& program,
                                   std::vector<array> inputs, const std::vector<Cached>& caches);

 private:
  struct Call {
    Body body;  // none for attention
    std::vector<View> in, out;
    std::vector<std::pair<Packed, int>> weights = {};  // of a matmul, with the input of any bias
  };

  struct Storage {
    enum { input, result, temporary } kind;
    size_t place;  // among the inputs or the results, or in bytes within the scratch memory
    size_t bytes = 0;
  };

  std::optional<std::vector<View>> lower(const array& node);
  std::optional<View> lower_view(const array& node);
  std::optional<View> lower_floats(const array& node);
  std::optional<View> lower_take(const array& node);

  View lower_matmul(const array& node, Packed weight);

  View view_of(const array& a);
  View new_view(const mx::Shape& shape, mx::Dtype dtype);
  View dense(const array& a);
  View reshaped(const array& a, const mx::Shape& shape);
  View call(Body body, std::vector<View> in, const array& out);
  void copy(const View& from, const View& to);
  void place_temporaries();
  void run(const Buffers& in, const Buffers& out, std::span<const Segment> segments) const;

  std::vector<Call> calls_;
  std::vector<Storage> buffers_;
  std::vector<mx::Shape> shapes_;  // of the results
  std::vector<mx::Dtype> dtypes_;
  size_t scratch_bytes_ = 0;
  std::optional<Attention> attention_;
  mx::Dtype slot_type_ = mx::float32;
  // These two are emptied when the program is finished.
  std::unordered_map<std::uintptr_t, View> views_;
  std::vector<array> inputs_;
};

}  // namespace quickset
