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

  bool operator==(const View&) const = default;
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

// What the programs of a replay attend to.
struct Caches {
  std::vector<std::tuple<array, int>> trees;  // for each sequence: its tree's parents, and its rows
  std::vector<std::tuple<array, array, int>>
      histories;  // keys, values and past: [program][sequence]
};

class Program {
 public:
  // Adds the calls for a node of the graph. Returns false, and adds none, for a kind that we lack.
  bool add(const array& node);

  // Ends the program, with these results. Of the arrays that it takes from outside, it keeps those
  // that are constant, and returns the others.
  std::vector<array> finish(const std::vector<array>& results,
                            const std::function<bool(const array&)>& is_constant);

  // A finished program, and where its inputs are among a node's. kPrevious stands for the first
  // result of the step before.
  struct Step {
    std::shared_ptr<const Program> program;
    std::vector<int> sources;
  };
  static constexpr int kPrevious = -1;

  // Makes the node that runs the steps in turn. After their results come the keys and values of the
  // histories that they have attended to, with the new rows in them.
  static std::vector<array> launch(std::vector<Step> steps, std::vector<array> inputs,
                                   const Caches& caches);

 private:
  struct Call {
    Body body;  // none for attention
    std::vector<View> in, out;
    std::vector<std::pair<Packed, int>> weights = {};  // of a matmul, with the input of any bias
  };

  struct Storage {
    enum { input, constant, result, temporary } kind;
    size_t place;  // among those of its kind, or in bytes within the scratch memory
    size_t bytes = 0;
  };

  std::optional<std::vector<View>> lower(const array& node);
  std::optional<View> lower_view(const array& node);
  std::optional<View> lower_floats(const array& node);
  std::optional<View> lower_take(const array& node);

  View lower_matmul(const array& node, Matmul product);

  View view_of(const array& a);
  View new_view(const mx::Shape& shape, mx::Dtype dtype);
  View dense(const array& a);
  View reshaped(const array& a, const mx::Shape& shape);
  View call(Body body, std::vector<View> in, const array& out);
  void copy(const View& from, const View& to);
  void place_temporaries();
  void run(const Buffers& in, const Buffer* out, std::span<const Segment> segments) const;

  std::vector<Call> calls_;
  std::vector<Storage> buffers_;
  std::vector<array> constants_;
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
