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
enum { WORDS = 8, COUNT = 3, FEW_ROWS = 6, FETCHED_BYTES = 1024 };
typedef float Floats __attribute__((vector_size(4 * WORDS), aligned(1), may_alias));
typedef int Words __attribute__((vector_size(4 * WORDS), aligned(1), may_alias));
#define LANE_NUMBERS ((Words){0, 1, 2, 3, 4, 5, 6, 7})

/* Keeps the columns' chains of sums interleaved, where GCC would put one after the other and make each wait. */
#ifdef __AVX__
#define IN_ORDER(SUM) __asm__ volatile("" : "+v"(SUM))
#else
#define IN_ORDER(SUM)
#endif

/* A term is masked where it lies in its half of the word, so its factor is divided by its place's value.
 * The factors of one step are a vector for each place, and then each word's sum of them, for the zero points.
 * False if a factor is near overflow, since sums are scaled last, or infinite, which would cancel to a NaN. */
OUTLINE bool arrange(const Product *p, const float *a, Size steps, float *restrict arranged) {
  const int bits = p->bits, each = 32 / bits;
  Floats nothing = {0};
  for (Size step = 0; step < steps; step++, arranged += (each + 1) * WORDS) {
    Floats sum = {0};
    for (int place = 0; place < each; place++) {
      const Size first = step * WORDS * each + place;
      Floats factors = {0};
      if (first + (WORDS - 1) * each < p->sizes[DEPTH])
        UNROLLED for (int lane = 0; lane < WORDS; lane++) factors[lane] = a[first + lane * each];
      else
        for (int lane = 0; first + lane * each < p->sizes[DEPTH]; lane++) factors[lane] = a[first + lane * each];
      static const float INVERSES[] = {1, 0x1p-4f, 0x1p-8f, 0x1p-12f};
      ((Floats *)arranged)[place] = factors * INVERSES[place * bits / 4 % 4];
      sum -= factors;
      nothing += factors * 0x1p32f * 0;
    }
    ((Floats *)arranged)[each] = sum * (p->zeros ? 1 : zero_of(p, 0));
  }
  for (int lane = 0; lane < WORDS; lane++)
    if (nothing[lane] != 0) return false;
  return true;
}

/* Where a column's words, scales and zero points start. */
typedef struct { const Packed *words; const float *scales; const unsigned char *zeros; } Column;

/* One step of a few columns, from the word `at` on. `span` words share a block, and `count` of them exist. */
INLINE void add_step(int bits, int span, int count, const Column *columns, Size at, Size block, const Floats *factors,
                     bool has_zeros, Floats *totals) {
  const int each = 32 / bits;
  Words packed[COUNT] = {0};
  Floats sums[COUNT];
  UNROLLED for (int n = 0; n < COUNT; n++) {
    if (count == WORDS) packed[n] = *(const Words *)(columns[n].words + at);
    else UNROLLED for (int lane = 0; lane < count; lane++) packed[n][lane] = columns[n].words[at + lane];
    unsigned zeros = 0;
    if (has_zeros) memcpy(&zeros, columns[n].zeros + block, count / span);
    sums[n] = factors[each];
    const Words own_zeros = ((int)zeros + (Words){0}) >> LANE_NUMBERS / span * 8 & 255;
    if (has_zeros) sums[n] *= __builtin_convertvector(own_zeros, Floats);
  }
  UNROLLED for (int place = 0; place < each; place++)
    UNROLLED for (int n = 0; n < COUNT; n++) {
      if (place == each / 2) packed[n] >>= 16;
      sums[n] += __builtin_convertvector(packed[n] & (((1 << bits) - 1) << place * bits % 16), Floats) * factors[place];
      IN_ORDER(sums[n]);
    }
  UNROLLED for (int n = 0; n < COUNT; n++) {
    Words scale = (Words)(columns[n].scales[block] - (Floats){0});
    UNROLLED for (int k = 1; k < count / span; k++) {
      const Words is_own = LANE_NUMBERS / span == k;
      scale = ((Words)(columns[n].scales[block + k] - (Floats){0}) & is_own) | (scale & ~is_own);
    }
    totals[n] += sums[n] * (Floats)scale;
  }
}

INLINE void columns_of(int bits, int span, bool has_zeros, const Product *p, Size left, Size right) {
  const Size each = 32 / bits, length = p->blocks * p->block / each, steps = pieces(length, WORDS);
  const int shift = __builtin_ctzll(span < WORDS ? span : p->block / each);
  Size to[FEW_ROWS];
  offsets(p, ROWS, OF_C, 0, p->sizes[ROWS], to);
  for (; left < right; left += COUNT) {
    Column columns[COUNT];
    UNROLLED for (int n = 0; n < COUNT; n++) {
      const Size own = least(left + n, right - 1), first = own * p->blocks;
      const Packed *words = (const Packed *)p->b + own * length;
      columns[n] = (Column){words, p->scales + first, has_zeros ? p->zeros + first : NULL};
    }
    for (Size r = 0; r < p->sizes[ROWS]; r++) {
      const Floats *factors = (const Floats *)p->scratch + r * steps * (each + 1);
      Floats totals[COUNT] = {0};
      Size at = 0;
      for (; at + WORDS <= length; at += WORDS, factors += each + 1) {
        /* The columns that follow are fetched from end to end. */
        fetch_beyond(columns[COUNT - 1].words, 4 * (length + COUNT * at) + FETCHED_BYTES);
        fetch_beyond(columns[COUNT - 1].words, 4 * (length + COUNT * at) + FETCHED_BYTES + LINE);
        fetch_beyond(columns[COUNT - 1].scales, 4 * (p->blocks + COUNT * (at >> shift)) + FETCHED_BYTES / 4);
        add_step(bits, span, WORDS, columns, at, at >> shift, factors, has_zeros, totals);
      }
      UNROLLED for (int count = span; count < WORDS; count += span)
        if (at + count == length) add_step(bits, span, count, columns, at, at >> shift, factors, has_zeros, totals);
      UNROLLED for (int n = 0; n < COUNT; n++) {
        const union { Floats all; Quarter half[2]; } x = {totals[n]};
        const Quarter sum = x.half[0] + x.half[1];
        if (left + n < right) p->c[to[r] + left + n] = (sum[0] + sum[2]) + (sum[1] + sum[3]);
      }
    }
  }
}

static void inner_products(const void *given, int part, int parts) {
  const Product *p = given;
  const Size left = start_of(p->sizes[COLUMNS], part, parts), right = start_of(p->sizes[COLUMNS], part + 1, parts);
  const Size span = least(p->block * p->bits / 32, WORDS);
#define FORM(BITS, SPAN)                 \
  if (p->bits == BITS && span == SPAN)   \
    p->zeros ? columns_of(BITS, SPAN, true, p, left, right) : columns_of(BITS, SPAN, false, p, left, right);
  FORM(4, 2) else FORM(4, 4) else FORM(4, 8) else FORM(8, 4) else FORM(8, 8)
}

/* Whether the product has been done. */
static bool streamed(Product *p, Share *share, bool is_large) {
  const Size each = 32 / p->bits, steps = pieces(p->blocks * p->block, WORDS * each);
  const Size floats = steps * (each + 1) * WORDS;
  if (p->sizes[ROWS] > FEW_ROWS || p->bits < 4 || !is_contiguous(p, DEPTH, OF_A)) return false;
  if (!(p->scratch = aligned_alloc(sizeof(Floats), p->sizes[ROWS] * floats * sizeof(float)))) return false;
  Size from[FEW_ROWS];
  offsets(p, ROWS, OF_A, 0, p->sizes[ROWS], from);
  bool is_finite = true;
  for (Size r = 0; r < p->sizes[ROWS]; r++)
    is_finite &= arrange(p, p->a + from[r], steps, (float *)p->scratch + r * floats);
  if (is_finite) share(inner_products, p);
  free(p->scratch);
  return is_finite;
}
