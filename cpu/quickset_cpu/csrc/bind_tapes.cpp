// Records a graph once, and replays it on other inputs as a few nodes.
//
// A tape is a list of stages. Each is a program, or a node of a kind that we lack and that MLX
// runs, or a hole: a step that reads a cache, which Python fills in at each replay.
#include <nanobind/stl/function.h>

#include "program.h"

namespace quickset {
namespace {

constexpr size_t kLargestFolded = 1 << 16;  // items

using Fill = std::function<array(int hole, const std::vector<array>& inputs)>;

// Stands for an input of a tape, or for the result of a hole.
class Hole : public mx::UnaryPrimitive {
 public:
  explicit Hole(int index) : UnaryPrimitive(mx::default_stream(mx::Device::cpu)), index(index) {}
  const char* name() const override { return "Hole"; }
  void eval_cpu(const std::vector<array>&, array&) override {
    throw std::invalid_argument("a value was read while its graph was being recorded");
  }
  void eval_gpu(const std::vector<array>& in, array& out) override { eval_cpu(in, out); }

  const int index;
};

bool is_lazy(const array& a) { return a.has_primitive() && a.status() == array::unscheduled; }

const Hole* hole_of(const array& a) {
  return is_lazy(a) ? dynamic_cast<const Hole*>(&a.primitive()) : nullptr;
}

class Tape {
 public:
  Tape(const std::vector<array>& inputs, const array& output) {
    Recording graph;
    for (const array& input : inputs) graph.varying[input.id()] = true, slot_of(graph, input);
    visit(graph, output);
    std::vector<array> stretch;
    auto program = std::make_shared<Program>();
    for (size_t i = 0; i <= graph.order.size(); ++i) {
      const array* node = i < graph.order.size() ? &graph.order[i] : nullptr;
      if (node && !hole_of(*node) && program->add(*node)) {
        stretch.push_back(*node);
        continue;
      }
      add_program(graph, std::exchange(program, std::make_shared<Program>()), stretch, i, output);
      stretch.clear();
      if (node) add_node(graph, *node);
    }
    output_ = slot_of(graph, output);
  }

  array replay(const std::vector<array>& inputs, const Fill& fill) const {
    std::vector<Optional> values = constants_;
    std::ranges::copy(inputs, values.begin());
    for (const Stage& stage : stages_) {
      std::vector<array> in;
      for (int slot : stage.in) in.push_back(*values[slot]);
      std::vector<array> out = stage.run(in, fill);
      for (size_t i = 0; i < out.size(); ++i) values[stage.out[i]] = std::move(out[i]);
    }
    return *values[output_];
  }

  std::vector<std::string> on_mlx;  // the kinds of node that we lack

 private:
  struct Recording {
    std::vector<array> order;                             // the nodes, each after its inputs
    std::unordered_map<std::uintptr_t, bool> varying;     // whether it depends on an input
    std::unordered_map<std::uintptr_t, size_t> last_use;  // as a place in the order
    std::unordered_map<std::uintptr_t, int> slots;
  };

  struct Stage {
    std::function<std::vector<array>(const std::vector<array>&, const Fill&)> run;
    std::vector<int> in, out;  // slots
  };

  static bool varies(Recording& graph, const array& a) {
    if (const auto known = graph.varying.find(a.id()); known != graph.varying.end())
      return known->second;
    const auto own = [&](const array& input) { return varies(graph, input); };
    const bool result = hole_of(a) || (is_lazy(a) && std::ranges::any_of(a.inputs(), own));
    return graph.varying[a.id()] = result;
  }

  // What depends on weights alone is left to MLX, which computes it once. But a broadcast of it
  // is better kept as a view, and a large result is better not kept at all.
  static void visit(Recording& graph, const array& a) {
    if (!is_lazy(a) || graph.slots.contains(a.id()) || graph.last_use.contains(a.id())) return;
    const bool is_broadcast = a.primitive().name() == std::string_view("Broadcast");
    if (!varies(graph, a) && !is_broadcast && a.size() <= kLargestFolded) return;
    for (const array& input : a.inputs()) visit(graph, input);
    for (const array& input : a.inputs())
      if (graph.last_use.contains(input.id())) graph.last_use[input.id()] = graph.order.size();
    for (const array& output : a.outputs()) graph.last_use[output.id()] = 0;
    graph.order.push_back(a);
  }

  int slot_of(Recording& graph, const array& a) {
    const auto [entry, is_new] = graph.slots.try_emplace(a.id(), constants_.size());
    const bool is_constant = !graph.last_use.contains(a.id()) && !varies(graph, a);
    if (is_new) constants_.push_back(is_constant ? Optional(a) : std::nullopt);
    return entry->second;
  }

  std::vector<int> slots_of(Recording& graph, const std::vector<array>& arrays) {
    std::vector<int> slots;
    for (const array& a : arrays) slots.push_back(slot_of(graph, a));
    return slots;
  }

  // Its results are those that are read from `end` on.
  void add_program(Recording& graph, std::shared_ptr<Program> program,
                   const std::vector<array>& nodes, size_t end, const array& output) {
    std::vector<array> results;
    for (const array& node : nodes)
      for (const array& a : node.outputs())
        if (graph.last_use.at(a.id()) >= end || a.id() == output.id()) results.push_back(a);
    if (results.empty()) return;
    const std::vector<array> inputs = program->finish(results);
    const auto run = [program](auto& in, auto&) { return Program::launch(program, in); };
    stages_.push_back({run, slots_of(graph, inputs), slots_of(graph, results)});
  }

  void add_node(Recording& graph, const array& node) {
    Stage stage{{}, slots_of(graph, node.inputs()), slots_of(graph, node.outputs())};
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    for (const array& a : node.outputs()) shapes.push_back(a.shape()), dtypes.push_back(a.dtype());
    if (const Hole* hole = hole_of(node)) {
      stage.run = [=, index = hole->index](auto& in, const Fill& fill) {
        const array filled = fill(index, in);
        require(filled.shape() == shapes[0] && filled.dtype() == dtypes[0],
                "replay: a hole's result is not as it was recorded");
        return std::vector{filled};
      };
    } else {
      on_mlx.push_back(node.primitive().name());
      stage.run = [=, primitive = node.primitive_ptr()](auto& in, auto&) {
        return array::make_arrays(shapes, dtypes, primitive, in);
      };
    }
    stages_.push_back(std::move(stage));
  }

  std::vector<Stage> stages_;
  std::vector<Optional> constants_;  // by slot. The inputs have the first slots
  int output_;
};

}  // namespace

void bind_tapes(nanobind::module_& m) {
  m.def("hole", [](int index, const std::vector<array>& inputs, const array& like) {
    return array(like.shape(), like.dtype(), std::make_shared<Hole>(index), inputs);
  });
  m.def("record", [](const std::vector<array>& inputs, const array& output) {
    Tape tape(inputs, output);
    std::vector<std::string> on_mlx = tape.on_mlx;
    return std::make_tuple(sealed(std::move(tape)), on_mlx);
  });
  m.def("replay", [](const nanobind::capsule& tape, const std::vector<array>& inputs,
                     const Fill& fill) { return opened<Tape>(tape).replay(inputs, fill); });
}

}  // namespace quickset
