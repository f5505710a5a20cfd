// Decodes GGUF's blocks of quantised weights, 16 weights at a time. TYPE is the type's number.

#define Q4_0 2
#define Q4_1 3
#define Q5_0 6
#define Q5_1 7
#define Q8_0 8
#define Q2_K 10
#define Q3_K 11
#define Q4_K 12
#define Q5_K 13
#define Q6_K 14
#define IQ4_NL 20
#define IQ4_XS 23
#define MXFP4 39

inline int pair_at(const device uint8_t* bytes) {
  return int(bytes[0]) | (int(bytes[1]) << 8);
}

inline float half_at(const device uint8_t* bytes) {
  return float(as_type<float16_t>(ushort(pair_at(bytes))));
}

// Adds `weight` times a field of each of 16 bytes.
inline void add_fields(
    thread int* codes, const device uint8_t* bytes, int shift, int mask, int weight) {
  UNROLL
  for (int i = 0; i < 16; i++) {
    codes[i] += ((int(bytes[i]) >> shift) & mask) * weight;
  }
}

// One of Q4_K's 6-bit factors: with `side` 0 a group's scale, and with 1 its minimum.
inline float factor_of(const device uint8_t* bytes, int group, int side) {
  const int early = int(bytes[4 * side + group % 4]);
  const int late = ((int(bytes[8 + group % 4]) >> (4 * side)) & 15) | ((early >> 6) << 4);
  return float(group < 4 ? early & 63 : late);
}

// The tables of the 4-bit types that are not linear, in the bytes and nibbles of constants.
inline int on_curve(int code) {
  const ulong table = code < 8 ? 0x766a5d4f3f2d1801ul : 0xf1d9c5b5a6998d81ul;
  return int((table >> (8 * (code % 8))) & 255ul) - 128;
}

inline int twice_fp4(int code) {
  const int size = int((0xc8643210u >> (4 * (code % 8))) & 15u);
  return code < 8 ? size : -size;
}

// Weights 16 * chunk to 16 * chunk + 15 of a row, whose blocks hold PARTS chunks in BYTES bytes.
template <int TYPE, int PARTS, int BYTES>
inline void decode(thread float* weights, const device uint8_t* row, int chunk) {
  const device uint8_t* b = row + chunk / PARTS * BYTES;
  const int part = chunk % PARTS;
  const int side = part % 2;
  const int group = part / 2;
  int codes[16] = {0};
  float scale = half_at(b);
  float bias = 0.0f;
  if (TYPE == Q8_0) {
    UNROLL
    for (int i = 0; i < 16; i++) {
      codes[i] = (int(b[2 + 16 * part + i]) ^ 128) - 128;
    }
  } else if (PARTS == 2) {  // the nibbles come last, and any fifth bits just before them
    add_fields(codes, b + (BYTES - 16), 4 * part, 15, 1);
    if (TYPE == Q5_0 || TYPE == Q5_1) {
      const int fifths = pair_at(b + (BYTES - 20) + 2 * part);
      UNROLL
      for (int i = 0; i < 16; i++) {
        codes[i] += ((fifths >> i) & 1) * 16;
      }
    }
    if (TYPE == Q4_1 || TYPE == Q5_1) {
      bias = half_at(b + 2);
    } else if (TYPE == Q4_0 || TYPE == Q5_0) {
      bias = scale * (TYPE == Q4_0 ? -8.0f : -16.0f);
    } else if (TYPE == MXFP4) {
      scale = 0.5f * as_type<float>(uint(b[0]) << 23);
    }
  } else if (TYPE == Q2_K) {
    add_fields(codes, b + 16 + 32 * (part / 8) + 16 * side, 2 * (group % 4), 3, 1);
    scale = half_at(b + 80) * float(int(b[part]) & 15);
    bias = -half_at(b + 82) * float(int(b[part]) >> 4);
  } else if (TYPE == Q3_K) {
    add_fields(codes, b + 32 + 32 * (part / 8) + 16 * side, 2 * (group % 4), 3, 1);
    add_fields(codes, b + 16 * side, group, 1, 4);
    const int low = (int(b[96 + part % 8]) >> (4 * (part / 8))) & 15;
    const int high = (int(b[104 + part % 4]) >> (2 * (part / 4))) & 3;
    scale = half_at(b + 108) * float(low + 16 * high - 32);
    bias = -4.0f * scale;
  } else if (TYPE == Q4_K || TYPE == Q5_K) {
    add_fields(codes, b + (BYTES - 128) + 32 * (group / 2) + 16 * side, 4 * (group % 2), 15, 1);
    if (TYPE == Q5_K) {
      add_fields(codes, b + 16 + 16 * side, group, 1, 16);
    }
    scale *= factor_of(b + 4, group, 0);
    bias = -half_at(b + 2) * factor_of(b + 4, group, 1);
  } else if (TYPE == Q6_K) {
    add_fields(codes, b + 64 * (part / 8) + 16 * (part % 4), 4 * (part / 4 % 2), 15, 1);
    add_fields(codes, b + 128 + 32 * (part / 8) + 16 * side, 2 * (group % 4), 3, 16);
    scale = half_at(b + 208) * float((int(b[192 + part]) ^ 128) - 128);
    bias = -32.0f * scale;
  } else if (TYPE == IQ4_XS) {
    add_fields(codes, b + 8 + 16 * group, 4 * side, 15, 1);
    const int low = (int(b[4 + group / 2]) >> (4 * (group % 2))) & 15;
    scale *= float(low + 16 * ((pair_at(b + 2) >> (2 * group)) & 3) - 32);
  }
  UNROLL
  for (int i = 0; i < 16; i++) {
    const bool is_curved = TYPE == IQ4_NL || TYPE == IQ4_XS;
    const int level = TYPE == MXFP4 ? twice_fp4(codes[i]) : is_curved ? on_curve(codes[i]) : codes[i];
    weights[i] = scale * float(level) + bias;
  }
}
