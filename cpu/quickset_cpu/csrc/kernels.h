// The kernels, as plain functions over dense buffers. Only the bind* files know MLX.
//
// One rule holds for all of them: a row's result depends on that row's inputs alone, never on
// the number of rows, their order or the thread that computes it. So every sum has a fixed
// order, and the build forbids the compiler to fuse or reorder arithmetic (-ffp-contract=off).
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace quickset {

enum class Dtype { bf16, f16, f32, i8 };

constexpr int size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : dtype == Dtype::i8 ? 1 : 2; }

struct Buffer {
  void* data = nullptr;  // null for an optional argument that was left out
  Dtype dtype = Dtype::f32;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  Buffer operator+(size_t items) const { return {as<char>() + items * size_of(dtype), dtype}; }
};

const char* instruction_set();
void start_threads(int count);

constexpr int kMaxGroup = 64;

// `narrowed` is bf16 in 12 bits. `bytes` is affine with a byte for each weight of under 8 bits.
enum class Format { floats, narrowed, affine, bytes, mxfp4, nvfp4, mxfp8 };

// The types of GGUF that are blocks of quantised weights, by their numbers there.
enum class Blocks {
  q4_0 = 2,
  q4_1,
  q5_0 = 6,
  q5_1,
  q8_0,
  q2_k = 10,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl = 20,
  iq4_xs = 23,
  mxfp4 = 39,
};

// Weights [experts, outputs, inputs], stored in the order in which matmul reads them.
struct Packed {
  Buffer buffer;  // has the type of the weights, or of their scales
  int experts, outputs, inputs;
  Format format;
  int bits, group;     // per weight, and the inputs of one step
  int base, outliers;  // of narrowed weights: the lowest exponent, and how many do not fit
  int parts =
      1;  // of a step. Each has whole numbers by which it multiplies the step's scale and bias
};

struct Projection {
  Packed weight;
  Buffer bias = {}, out = {};
};

// Which expert each row of a product goes through. Each row of x serves `fan` rows of the output.
struct Routing {
  const int32_t* experts = nullptr;  // null if the weights have only one
  int fan = 1;
};

Packed narrowest(Buffer weight, Packed as_bf16);  // narrowed, if these weights allow it
size_t packed_bytes(Packed weight);               // with room for padding and alignment
void pack(Buffer weight, std::span<const Buffer> scales_and_biases, Packed out);
Packed format_for(Blocks type);  // the one that holds its values. Its bits are 0 if there is none
void pack_blocks(Blocks type, const uint8_t* blocks, size_t row_bytes, Packed out);
std::span<char> packed_memory(Packed weight);  // all that `pack` writes
void ask_for_huge_pages(Packed weight);        // discards the contents
void unpack_rows(Packed weight, const int32_t* ids, int count, Buffer out);
void matmul(Buffer x, int rows, std::span<const Projection> projections, Routing routing = {});

// An 8-bit slot of keys or values: `dim` signed bytes, and then a float scale for each 64.
constexpr int kSlotGroup = 64;
constexpr int packed_width(int dim) { return dim + 4 * ((dim + kSlotGroup - 1) / kSlotGroup); }
constexpr int packed_dim(int width) {
  return width - 4 * ((width + kSlotGroup + 3) / (kSlotGroup + 4));
}

void pack_slots(Buffer x, int slots, int dim, Buffer out);
// In each head, slot start + i gets what slot start + rows[i] holds.
void move_slots(Buffer buffer, int heads, int capacity, int width, int start,
                std::span<const int> rows);

struct Attention {
  int heads, kv_heads, key_dim, value_dim;
  int rows;                // the queries: the last `rows` nodes of the tree
  int head_rows;           // from one head to the next, in the queries and the output
  int capacity;            // slots per head in keys and values
  int past;                // slots of history; node i is in slot past + i
  int nodes;               // of the whole tree
  const int32_t* parents;  // [nodes]; -1 for the root
  int window;              // positions that a row sees, its own included; 0 for all
  const int32_t* reach;    // [rows], or null: a narrower window for each row
  float scale;
  float softcap;  // scores become softcap * tanh(score / softcap); 0 for none
};

void attention(const Attention& shape, Buffer queries, Buffer keys, Buffer values, Buffer sinks,
               Buffer out);

// Puts the keys or the values of a tree's rows into their slots.
void store_slots(const Attention& shape, Buffer rows, Buffer buffer);

// Texts end to end, as [rows, heads * dim]. A row sees all of its own text, and no other.
void attend_texts(std::span<const int> lengths, int heads, int dim, Buffer queries, Buffer keys,
                  Buffer values, Buffer out);

struct Rope {
  int heads, rows, width;
  int dims;  // the leading part of the width that turns
  bool interleaved;
  float base, scale;
  const float* periods;  // [dims / 2]; replaces base unless null
  const int32_t* positions;
};

void rope(const Rope& shape, Buffer x, Buffer out);
void rms_norm(Buffer x, int rows, int width, Buffer weight, float eps, Buffer out);
void add_norm(Buffer x, Buffer y, int rows, int width, Buffer weight, Buffer bias, float eps,
              Buffer out);
void gelu(Buffer x, int rows, int width, bool tanh, Buffer out);
void swiglu(Buffer gate, Buffer x, size_t size, Buffer out);

// One sequence's share of the rows, and its cache.
struct Segment {
  Attention shape;
  Buffer keys = {}, values = {};
};

void convolve(Buffer x, Buffer history, Buffer weight, Buffer bias, const int32_t* parents,
              int nodes, int channels, int kernel_size, Buffer out);

// What the recurrence needs of each node of a tree. All but k is float32.
struct Records {
  const float *g, *u;
  Buffer k;
};

struct Recurrence {
  int heads, key_heads, value_dim, key_dim;
  Records pending;
  const int32_t* path;  // through the pending records
  int path_length;
  Records tree;  // with v in the place of u
  Buffer q;
  const float* beta;  // null for Mamba-2
  const int32_t* parents;
  int nodes;  // 0 to fold only
};

// The pending path is folded into `state`, in place.
void recur(const Recurrence& shape, float* state, Buffer y, float* u);

struct Sampling {
  float temperature;
  int top_k;
  float top_p, min_p;
};

void perturb(Buffer logits, int rows, int vocab, const uint32_t* keys, Sampling sampling,
             float* out);
void top(Buffer scores, int rows, int vocab, int count, int32_t* ids, float* probabilities);

}  // namespace quickset
