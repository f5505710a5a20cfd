// Records a graph once, and replays it on other inputs as a few nodes.
//
// A tape is a list of stages. Each is a program, or a node of a kind that we lack and that MLX
// runs, or a hole: a step that reads a cache, which Python fills in at each replay.
#include <nanobind/stl/function.h>

#include <numeric>

#include "program.h"

namespace quickset {
namespace {

constexpr size_t kLargestFolded = 1 << 16;  // items

using Fill = std::function<array(int hole, const std::vector<array>& inputs)>;

using Form = std::pair<mx::Shape, mx::Dtype>;

// What changes from one replay to the next, beside the inputs.
struct Replay {
  const Fill& fill;
  const Caches& caches;
};

// The kernels trust their arguments.
const array& checked(const array& a, const Form& form) {
  require(a.shape() == form.first && a.dtype() == form.second,
          "replay: an array is not as it was recorded");
  return a;
}

// Stands for an input of a tape, or for the result of a hole.
struct Hole : StandIn {
  int index;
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
    for (const array& input : inputs) forms_.emplace_back(input.shape(), input.dtype());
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
    output_ = slot_of(graph, output), output_form_ = {output.shape(), output.dtype()};
  }

  // Returns the output, and then the keys and values of the caches, if a program has attended.
  std::vector<array> replay(const std::vector<array>& inputs, const Replay& with) const {
    std::vector<Optional> values = constants_;
    check(inputs);
    std::ranges::copy(inputs, values.begin());
    std::vector<array> results;
    for (const Stage& stage : stages_) {
      std::vector<array> in;
      for (int slot : stage.in) in.push_back(*values[slot]);
      const std::vector<array> out = stage.run(std::move(in), with);
      for (size_t i = 0; i < stage.out.size(); ++i) values[stage.out[i]] = out[i];
      results.insert(results.end(), out.begin() + stage.out.size(), out.end());
    }
    results.insert(results.begin(), *values[output_]);
    return results;
  }

  // Whether it is one program, whose output could be its first input.
  bool can_chain() const {
    return stages_.size() == 1 && stages_[0].program && stages_[0].out == std::vector{output_} &&
           !forms_.empty() && forms_[0] == output_form_;
  }

  // Replays tapes as one node, in which each has the last one's output for its first input. Returns
  // the output of each, and then the keys and values.
  static std::vector<array> chain(const std::vector<const Tape*>& tapes,
                                  const std::vector<array>& inputs, const Caches& caches) {
    std::vector<Program::Step> steps;
    for (const Tape* tape : tapes) {
      require(tape->can_chain(), "chain: a tape is not a single program");
      tape->check(inputs);
      auto& step = steps.emplace_back(tape->stages_[0].program, tape->stages_[0].in);
      if (steps.size() > 1) std::ranges::replace(step.sources, 0, Program::kPrevious);
    }
    return Program::launch(std::move(steps), inputs, caches);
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
    std::function<std::vector<array>(std::vector<array>, const Replay&)> run;
    std::vector<int> in, out;  // slots
    std::shared_ptr<const Program> program = {};
  };

  void check(const std::vector<array>& inputs) const {
    require(inputs.size() == forms_.size(), "replay: the inputs are not those that were recorded");
    for (size_t i = 0; i < inputs.size(); ++i) checked(inputs[i], forms_[i]);
  }

  static bool is_constant(Recording& graph, const array& a) {
    return !graph.last_use.contains(a.id()) && !varies(graph, a);
  }

  static bool varies(Recording& graph, const array& a) {
    if (const auto known = graph.varying.find(a.id()); known != graph.varying.end())
      return known->second;
    const auto own = [&](const array& input) { return varies(graph, input); };
    const bool result = hole_of(a) || (is_lazy(a) && std::ranges::any_of(a.inputs(), own));
    return graph.varying[a.id()] = result;
  }

  // What depends on weights alone is left to MLX, which computes it once. But a broadcast or a
  // transpose is better kept as a view, and a large result is better not kept at all.
  static void visit(Recording& graph, const array& a) {
    if (!is_lazy(a) || graph.slots.contains(a.id()) || graph.last_use.contains(a.id())) return;
    const std::string_view kind = a.primitive().name();
    const bool is_view = kind == "Broadcast" || kind == "Transpose";
    if (!varies(graph, a) && !is_view && a.size() <= kLargestFolded) return;
    for (const array& input : a.inputs()) visit(graph, input);
    for (const array& input : a.inputs())
      if (graph.last_use.contains(input.id())) graph.last_use[input.id()] = graph.order.size();
    for (const array& output : a.outputs()) graph.last_use[output.id()] = 0;
    graph.order.push_back(a);
  }

  int slot_of(Recording& graph, const array& a) {
    const auto [entry, is_new] = graph.slots.try_emplace(a.id(), constants_.size());
    if (is_new) constants_.push_back(is_constant(graph, a) ? Optional(a) : std::nullopt);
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
    const std::vector<array> inputs =
        program->finish(results, [&](const array& a) { return is_constant(graph, a); });
    Program::Step step{program, std::vector<int>(inputs.size())};
    std::iota(step.sources.begin(), step.sources.end(), 0);
    const auto run = [step](std::vector<array> in, const Replay& with) {
      return Program::launch({step}, std::move(in), with.caches);
    };
    stages_.push_back({run, slots_of(graph, inputs), slots_of(graph, results), program});
  }

  void add_node(Recording& graph, const array& node) {
    Stage stage{{}, slots_of(graph, node.inputs()), slots_of(graph, node.outputs())};
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    for (const array& a : node.outputs()) shapes.push_back(a.shape()), dtypes.push_back(a.dtype());
    if (const Hole* hole = hole_of(node)) {
      stage.run = [form = Form{shapes[0], dtypes[0]}, index = hole->index](auto in, auto& with) {
        return std::vector{checked(with.fill(index, in), form)};
      };
    } else {
      on_mlx.push_back(node.primitive().name());
      stage.run = [=, primitive = node.primitive_ptr()](auto in, auto&) {
        return array::make_arrays(shapes, dtypes, primitive, in);
      };
    }
    stages_.push_back(std::move(stage));
  }

  std::vector<Stage> stages_;
  std::vector<Optional> constants_;  // by slot. The inputs have the first slots
  std::vector<Form> forms_;          // of the inputs
  int output_;
  Form output_form_{{}, mx::float32};
};

array attend_op(const array& q, const array& k, const array& v, float scale, int window,
                const Optional& sinks, float softcap) {
  require(q.ndim() == 4 && k.ndim() == 4 && k.shape(1) && q.shape(1) % k.shape(1) == 0 &&
              q.shape(0) == 1 && k.shape() == mx::Shape{1, k.shape(1), q.shape(2), q.shape(3)} &&
              v.shape() == k.shape() && k.dtype() == floats(q).dtype() && v.dtype() == q.dtype() &&
              (!sinks || sinks->size() == size_t(q.shape(1))),
          "attend: expected arrays [1, heads, rows, dim] of one type, and one sink for each head");
  const auto attend = std::make_shared<Attend>();
  attend->shape = {.heads = q.shape(1),
                   .kv_heads = k.shape(1),
                   .key_dim = q.shape(3),
                   .value_dim = q.shape(3),
                   .head_rows = q.shape(2),
                   .window = window,
                   .scale = scale,
                   .softcap = softcap};
  return array(q.shape(), q.dtype(), attend, with_optional({q, k, v}, sinks, q.dtype()));
}

}  // namespace

void bind_tapes(nanobind::module_& m) {
  using namespace nanobind::literals;
  m.def("hole", [](int index, const std::vector<array>& inputs, const array& like) {
    const auto hole = std::make_shared<Hole>();
    hole->index = index;
    return array(like.shape(), like.dtype(), hole, inputs);
  });
  m.def("attend", attend_op, "q"_a, "k"_a, "v"_a, "scale"_a, "window"_a, "sinks"_a.none(),
        "softcap"_a);
  m.def("record", [](const std::vector<array>& inputs, const array& output) {
    Tape tape(inputs, output);
    const auto facts = std::make_tuple(tape.can_chain(), tape.on_mlx);
    return std::tuple_cat(std::make_tuple(sealed(std::move(tape))), facts);
  });
  using Trees = decltype(Caches::trees);
  using Histories = decltype(Caches::histories);
  m.def("replay", [](const nanobind::capsule& tape, const std::vector<array>& inputs,
                     const Fill& fill, Trees trees, Histories histories) {
    return opened<Tape>(tape).replay(inputs, {fill, {std::move(trees), std::move(histories)}});
  });
  m.def("chain", [](const std::vector<nanobind::capsule>& capsules,
                    const std::vector<array>& inputs, Trees trees, Histories histories) {
    std::vector<const Tape*> tapes;
    for (const nanobind::capsule& capsule : capsules) tapes.push_back(&opened<Tape>(capsule));
    return Tape::chain(tapes, inputs, {std::move(trees), std::move(histories)});
  });
}

}  // namespace quickset
