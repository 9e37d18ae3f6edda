/* Products with weights of 2, 4 or 8 bits, which have a scale and a zero point for each block of the depth.
 * A column is a row of 32-bit words, each with its first term in its lowest bits. They are unpacked in registers. */

typedef unsigned __attribute__((aligned(1), may_alias)) Packed;

INLINE float zero_of(const Product *p, Size block) { return p->zeros ? p->zeros[block] : 1 << (p->bits - 1); }

OUTLINE void pack(const Product *p, Size left, Size columns, Run run, Sum *restrict panels) {
  typedef int Integers __attribute__((vector_size(VECTOR_BYTES)));
  const int bits = p->bits, each = 32 / bits;
  for (Size n = 0; n < columns; n += LANES) {
    Sum *to = panels + n / PANEL * PANEL * run.words + n % PANEL;
    Size starts[LANES];
    const Packed *rows[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      starts[lane] = least(left + n + lane, p->sizes[COLUMNS] - 1) * p->blocks;
      rows[lane] = (const Packed *)p->b + starts[lane] * p->block / each;
    }
    for (Size k = 0, word = run.first / each; k < run.terms;) {
      const Size block = (run.first + k) / p->block, end = least((block + 1) * p->block - run.first, run.terms);
      Vector scales, zeros;
      UNROLLED for (int lane = 0; lane < LANES; lane++)
        scales[lane] = p->scales[starts[lane] + block], zeros[lane] = zero_of(p, starts[lane] + block);
      for (; k < end; word++) {
        Integers packed;
        UNROLLED for (int lane = 0; lane < LANES; lane++) packed[lane] = rows[lane][word];
        for (const Size last = least(k + each, end); k < last; k++, packed >>= bits)
          *(Vector *)(to + k * PANEL) = (__builtin_convertvector(packed & ((1 << bits) - 1), Vector) - zeros) * scales;
      }
    }
  }
}

/* A step takes so many words of a column, on any processor: blocks are too short for wider vectors to gain. */
enum { WORDS = 8, FEW_ROWS = 6, FETCHED_BYTES = 1024 };
typedef float Floats __attribute__((vector_size(4 * WORDS), aligned(1), may_alias));
typedef int Words __attribute__((vector_size(4 * WORDS), aligned(1), may_alias));

/* A term is masked where it lies in its half of the word, so its factor is divided by its place's value.
 * The factors of one step are a vector for each place, and then each word's sum of them, for the zero points. */
OUTLINE void arrange(const Product *p, const float *a, Size steps, float *restrict arranged) {
  const int bits = p->bits, each = 32 / bits;
  for (Size step = 0; step < steps; step++, arranged += (each + 1) * WORDS) {
    Floats sum = {0};
    for (int place = 0; place < each; place++) {
      const Size first = step * WORDS * each + place;
      Floats factors;
      UNROLLED for (int lane = 0; lane < WORDS; lane++)
        factors[lane] = first + lane * each < p->sizes[DEPTH] ? a[first + lane * each] : 0;
      ((Floats *)arranged)[place] = factors * (1.0f / (1 << place * bits % 16));
      sum -= factors;
    }
    ((Floats *)arranged)[each] = sum * (p->zeros ? 1 : zero_of(p, 0));
  }
}

/* One step's terms, added up in each word. `span` is how many of the words share a block. */
INLINE Floats step_of(int bits, int span, Words packed, const Floats *factors, const float *scales,
                      const unsigned char *zeros, Floats total) {
  const int each = 32 / bits;
  Floats sums[2] = {factors[each]}, scale, zero;
  UNROLLED for (int lane = 0; lane < WORDS; lane++) scale[lane] = scales[lane / span];
  if (zeros) {
    UNROLLED for (int lane = 0; lane < WORDS; lane++) zero[lane] = zeros[lane / span];
    sums[0] *= zero;
  }
  UNROLLED for (int place = 0; place < each; place++) {
    const int half = place * bits / 16;
    const Words terms = (half ? packed >> 16 : packed) & (((1 << bits) - 1) << place * bits % 16);
    if (place == each / 2) sums[half] = __builtin_convertvector(terms, Floats) * factors[place];
    else sums[half] += __builtin_convertvector(terms, Floats) * factors[place];
  }
  return (sums[0] + sums[1]) * scale + total;
}

INLINE void columns_of(int bits, int span, const Product *p, Size left, Size right) {
  const Size each = 32 / bits, words = p->blocks * p->block / each, steps = pieces(words, WORDS);
  const int shift = __builtin_ctzll(p->block / each);
  Size to[FEW_ROWS];
  offsets(p, ROWS, OF_C, 0, p->sizes[ROWS], to);
  for (Size n = left; n < right; n++) {
    const Packed *column = (const Packed *)p->b + n * words;
    const float *scales = p->scales + n * p->blocks;
    const unsigned char *zeros = p->zeros ? p->zeros + n * p->blocks : NULL;
    for (Size r = 0; r < p->sizes[ROWS]; r++) {
      const Floats *factors = (const Floats *)p->scratch + r * steps * (each + 1);
      Floats total = {0};
      Size at = 0;
      for (; at + WORDS <= words; at += WORDS, factors += each + 1) {
        __builtin_prefetch((const void *)((size_t)(column + at) + FETCHED_BYTES));
        total = step_of(bits, span, *(const Words *)(column + at), factors, scales + (at >> shift),
                        zeros ? zeros + (at >> shift) : NULL, total);
      }
      if (span < WORDS && at < words) {
        Words packed = {0};
        float last_scales[WORDS] = {0};
        unsigned char last_zeros[WORDS] = {0};
        UNROLLED for (int lane = 0; lane < WORDS - span; lane++)
          if (at + lane < words) {
            packed[lane] = column[at + lane], last_scales[lane / span] = scales[(at + lane) >> shift];
            if (zeros) last_zeros[lane / span] = zeros[(at + lane) >> shift];
          }
        total = step_of(bits, span, packed, factors, last_scales, zeros ? last_zeros : NULL, total);
      }
      p->c[to[r] + n] = ((total[0] + total[4]) + (total[1] + total[5])) + ((total[2] + total[6]) + (total[3] + total[7]));
    }
  }
}

static void inner_products(const void *given, int part, int parts) {
  const Product *p = given;
  const Size left = start_of(p->sizes[COLUMNS], part, parts), right = start_of(p->sizes[COLUMNS], part + 1, parts);
  const Size span = least(p->block * p->bits / 32, WORDS);
#define FORM(BITS, SPAN) if (p->bits == BITS && span == SPAN) columns_of(BITS, SPAN, p, left, right);
  FORM(4, 2) else FORM(4, 4) else FORM(4, 8) else FORM(8, 4) else FORM(8, 8)
}

/* Whether the product has been done. */
static bool streamed(Product *p, Share *share, bool is_large) {
  const Size each = 32 / p->bits, steps = pieces(p->blocks * p->block, WORDS * each), floats = steps * (each + 1) * WORDS;
  if (p->sizes[ROWS] > FEW_ROWS || p->bits < 4 || !is_contiguous(p, DEPTH, OF_A)) return false;
  if (!(p->scratch = aligned_alloc(sizeof(Floats), p->sizes[ROWS] * floats * sizeof(float)))) return false;
  Size from[FEW_ROWS];
  offsets(p, ROWS, OF_A, 0, p->sizes[ROWS], from);
  for (Size r = 0; r < p->sizes[ROWS]; r++) arrange(p, p->a + from[r], steps, (float *)p->scratch + r * floats);
  share(inner_products, p);
  free(p->scratch);
  return true;
}
