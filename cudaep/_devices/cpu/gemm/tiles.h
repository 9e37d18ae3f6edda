/* Products of many rows. B is packed into panels a few vectors wide, and A is read where it lies.
 * Packing is also what gathers a convolution's windows, transposes, and unpacks quantised blocks. */

enum { MOST_PANELS = 32, MOST_SHARED_BYTES = 1 << 22 };

/* Some words of the depth, from the term `first` on. */
typedef struct { Size first, terms, words; } Run;

/* Runs are about equally long, since a short one would not repay its pass over the result. */
INLINE Size run_length(const Product *p) {
  const Size words = pieces(p->sizes[DEPTH], TERMS);
  return pieces(pieces(words, pieces(words, RUN)), 16) * 16;
}
INLINE Run run_at(const Product *p, Size first, Size words) {
  const Size terms = least(words * TERMS, p->sizes[DEPTH] - first);
  return (Run){first, terms, pieces(terms, TERMS)};
}

#ifdef IN_BLOCKS
OUTLINE void pack(const Product *p, Size left, Size columns, Run run, Sum *restrict panels);
#else
OUTLINE void pack(const Product *p, Size left, Size columns, Run run, Sum *restrict panels) {
  Size down[RUN * TERMS], right[LANES];
  offsets(p, DEPTH, OF_B, run.first, run.words * TERMS, down);
  Size done = 0;
  if (is_contiguous(p, COLUMNS, OF_B)) {
    /* Row by row, which is how memory delivers them soonest. */
    done = columns / PANEL * PANEL;
    for (Size k = 0; k < run.words; k++)
      for (Size n = 0; n < done; n += PANEL)
        UNROLLED for (int v = 0; v < PANEL; v += LANES)
          *(Vector *)(panels + n * run.words + k * PANEL + v) = across(p->b + left + n + v, down + k * TERMS);
  }
  for (Size n = done; n < columns; n += LANES) {
    Sum *to = panels + n / PANEL * PANEL * run.words + n % PANEL;
    offsets(p, COLUMNS, OF_B, left + n, LANES, right);
    bool are_neighbours = true;
    for (int lane = 1; lane < LANES; lane++) are_neighbours &= right[lane] == right[0] + lane;
    if (are_neighbours)
      for (Size k = 0; k < run.words; k++) *(Vector *)(to + k * PANEL) = across(p->b + right[0], down + k * TERMS);
    else
      for (Size k = 0; k < run.words; k++) *(Vector *)(to + k * PANEL) = gathered(p->b, right, down + k * TERMS);
  }
}
#endif

/* Memory that will be needed next: `rows` pieces of `bytes` bytes. Tiles fetch it while they compute. */
typedef struct { const char *start; Size rows, pitch, bytes, at; } Ahead;

INLINE void fetch_line(Ahead *ahead) {
  __builtin_prefetch(ahead->start + ahead->at, 0, 2);
  if ((ahead->at += LINE) >= ahead->bytes) ahead->at = 0, ahead->start += ahead->pitch, ahead->rows--;
}

INLINE void tile_of(int height, int width, Size words, const Word *const *rows, const Sum *panel, Sum *const *results,
                    Size left, bool adds, Ahead *ahead) {
  Vector totals[HEIGHT][WIDTH];
  const Word *a[HEIGHT];
  UNROLLED for (int r = 0; r < height; r++) {
    a[r] = rows[r];
    __builtin_prefetch(results[r] + left, 1);
    __builtin_prefetch(results[r] + left + width * LANES - 1, 1);
    UNROLLED for (int v = 0; v < width; v++) totals[r][v] = (Vector){0};
  }
#define STEP(K)                                                                                          \
  UNROLLED for (int r = 0; r < height; r++) {                                                            \
    const Vector factor = splat(a[r][K]);                                                                \
    UNROLLED for (int v = 0; v < width; v++)                                                             \
      totals[r][v] = multiply_add(factor, *(const Vector *)(panel + (K) * PANEL + v * LANES), totals[r][v]); \
  }
  Size k = 0;
  Ahead next = *ahead;
  for (; next.rows && k + 4 <= words; k += 4) {
    fetch_line(&next);
    UNROLLED for (int u = 0; u < 4; u++) STEP(k + u)
  }
  ahead->start = next.start, ahead->rows = next.rows, ahead->at = next.at;
  _Pragma("GCC unroll 2") for (; k < words; k++) STEP(k)
  UNROLLED for (int r = 0; r < height; r++)
    UNROLLED for (int v = 0; v < width; v++) {
      Vector *result = (Vector *)(results[r] + left) + v;
      if (adds) totals[r][v] += *result;
      *result = totals[r][v];
    }
}

OUTLINE void tile(int height, int width, Size words, const Word *const *rows, const Sum *panel, Sum *const *results,
                  Size left, bool adds, Ahead *ahead) {
#define SHAPE(H, W) \
  if (height == H && width == W && W <= WIDTH) tile_of(H, W, words, rows, panel, results, left, adds, ahead);
  SHAPE(HEIGHT, 1) else SHAPE(HEIGHT, 2) else SHAPE(HEIGHT, 3) else SHAPE(LOW, 1) else SHAPE(LOW, 2) else SHAPE(LOW, 3)
}

/* Take one run into the rows from `top` to `bottom` of some columns, whose panels are packed. */
OUTLINE void multiply_panels(const Product *p, Size top, Size bottom, Size left, Size columns, Run run,
                             const Sum *panels, Ahead ahead) {
  const bool lies_along = is_contiguous(p, DEPTH, OF_A);
  const bool fetches_a = lies_along && !ahead.rows && p->counts[ROWS] == 1;
  Size down[RUN * TERMS], from[HEIGHT], to[HEIGHT];
  Term lines[HEIGHT][RUN * TERMS];
  Sum spare[HEIGHT][PANEL], *spares[HEIGHT], *results[HEIGHT];
  const Word *rows[HEIGHT];
  if (!lies_along) offsets(p, DEPTH, OF_A, run.first, run.terms, down);
  for (Size count; top < bottom; top += count) {
    const Size rest = bottom - top;
    const int height = rest <= LOW || (rest > HEIGHT && rest <= 2 * LOW) ? LOW : HEIGHT;
    count = least(height, rest);
    offsets(p, ROWS, OF_A, top, count, from);
    offsets(p, ROWS, OF_C, top, count, to);
    for (int r = 0; r < height; r++) {
      const A *row = r < count ? p->a + from[r] + (lies_along ? run.first : 0) : NULL;
      rows[r] = r < count ? words_of_row(row, lies_along ? NULL : down, run.terms, lines[r]) : rows[0];
      results[r] = r < count ? p->c + to[r] + left : NULL, spares[r] = spare[r];
    }
    if (fetches_a && rest > count) {
      const Size pitch = p->axes[ROWS]->strides[OF_A];
      const char *next = (const char *)(p->a + (top + count) * pitch + run.first);
      ahead = (Ahead){next, least(HEIGHT, rest - count), pitch * (Size)sizeof(A), run.terms * sizeof(A), 0};
    }
    for (Size n = 0; n < columns; n += PANEL) {
      const Size wide = least(PANEL, columns - n);
      const bool is_whole = count == height && wide % LANES == 0;
      tile(height, pieces(wide, LANES), run.words, rows, panels + n * run.words, is_whole ? results : spares,
           is_whole ? n : 0, is_whole && run.first, &ahead);
      for (int r = 0; !is_whole && r < count; r++)
        for (Size k = 0; k < wide; k++) results[r][n + k] = run.first ? results[r][n + k] + spare[r][k] : spare[r][k];
    }
  }
}

/* What packing some columns will read, if that is a matrix of weights too large to be in a cache. */
INLINE Ahead to_be_packed(const Product *p, Size left, Size columns, Run run) {
  const Size rows = p->sizes[ROWS];
  if (columns <= 0 || rows > 256 || p->counts[COLUMNS] != 1 || p->counts[DEPTH] != 1) return (Ahead){0};
  const Size step = p->axes[COLUMNS]->strides[OF_B], pitch = p->axes[DEPTH]->strides[OF_B], size = sizeof(B);
#ifdef IN_BLOCKS
  const B *packed = p->b + left * step + run.first * p->bits / 8;
  return (Ahead){(const char *)packed, columns, step, run.terms * p->bits / 8, 0};
#endif
  const char *start = (const char *)(p->b + left * step + run.first * pitch);
  if (step == 1) return (Ahead){start, run.terms, pitch * size, columns * size + LINE - 1, 0};
  return (Ahead){start, pitch == 1 ? columns : 0, step * size, run.terms * size + LINE - 1, 0};
}

/* Each part packs columns of its own, and takes them through all the rows. */
static void by_columns(const void *given, int part, int parts) {
  const Product *all = given;
  const Size each = pieces(all->sizes[COLUMNS], PANEL), count = all->sizes[BATCH] * each, words = run_length(all);
  const Size most = least(ROOM_WORDS / (words * PANEL), MOST_PANELS);
  /* A narrow share would make short reads. There are four parts for each thread, and then only one gets work. */
  if (count < parts * most && parts > 1) {
    if (part % 4) return;
    part /= 4, parts /= 4;
  }
  for (Size at = start_of(count, part, parts), end = start_of(count, part + 1, parts), last; at < end; at = last) {
    const Size item = at / each;
    last = least(end, (item + 1) * each);
    const Product p = item_of(all, item);
    const Size right = least((last - item * each) * PANEL, p.sizes[COLUMNS]);
    const Size step = pieces(last - at, pieces(last - at, most)) * PANEL;
    for (Size left = (at - item * each) * PANEL; left < right; left += step)
      for (Size first = 0; first < p.sizes[DEPTH]; first += words * TERMS) {
        const Run run = run_at(&p, first, words);
        const bool goes_on = first + run.terms < p.sizes[DEPTH];
        const Size columns = least(step, right - left), next = goes_on ? left : left + step;
        pack(&p, left, columns, run, room);
        const Run next_run = run_at(&p, goes_on * (first + run.terms), words);
        const Ahead ahead = to_be_packed(&p, next, least(step, right - next), next_run);
        multiply_panels(&p, 0, p.sizes[ROWS], left, columns, run, room, ahead);
      }
  }
}

/* Where there are few columns, all are packed once, run after run, and then each part takes rows of its own. */
INLINE Sum *shared_panels(const Product *p, Run run, Size panel) {
  return (Sum *)p->scratch + (run.first / TERMS * pieces(p->sizes[COLUMNS], PANEL) + panel * run.words) * PANEL;
}

static void pack_shared(const void *given, int part, int parts) {
  const Product *p = given;
  const Size each = pieces(p->sizes[COLUMNS], PANEL), words = run_length(p);
  const Size count = each * pieces(p->sizes[DEPTH], words * TERMS);
  for (Size at = start_of(count, part, parts), end = start_of(count, part + 1, parts), taken; at < end; at += taken) {
    const Run run = run_at(p, at / each * words * TERMS, words);
    const Size panel = at % each;
    taken = least(end - at, each - panel);
    pack(p, panel * PANEL, least(taken * PANEL, p->sizes[COLUMNS] - panel * PANEL), run, shared_panels(p, run, panel));
  }
}

static void by_rows(const void *given, int part, int parts) {
  const Product *p = given;
  const Size strips = pieces(p->sizes[ROWS], HEIGHT), words = run_length(p);
  const Size top = start_of(strips, part, parts) * HEIGHT;
  const Size bottom = least(start_of(strips, part + 1, parts) * HEIGHT, p->sizes[ROWS]);
  for (Size first = 0; first < p->sizes[DEPTH]; first += words * TERMS) {
    const Run run = run_at(p, first, words);
    multiply_panels(p, top, bottom, 0, p->sizes[COLUMNS], run, shared_panels(p, run, 0), (Ahead){0});
  }
}

static void in_tiles(Product *p, Share *share) {
  const Size columns = pieces(p->sizes[COLUMNS], PANEL) * PANEL;
  const Size bytes = pieces(columns * pieces(p->sizes[DEPTH], TERMS) * sizeof(Sum), LINE) * LINE;
  const bool is_tall = p->sizes[BATCH] == 1 && p->sizes[ROWS] > columns && columns <= 256 && bytes <= MOST_SHARED_BYTES;
  if (is_tall && (p->scratch = aligned_alloc(LINE, bytes))) {
    share(pack_shared, p);
    share(by_rows, p);
    free(p->scratch);
  } else {
    share(by_columns, p);
  }
}
