/* Products of a few rows, whose time goes into reading B. That is read once, in the order in which it lies. */

enum { FEW_ROWS = 4, AT_ONCE = 8, SPAN = 4096, MOST_SLICES = 8, FETCHED_BYTES = 1024 };

/* Some terms of all the rows of A, from `first` on. `lines` has room for them. */
INLINE void read_rows(const Product *p, Size first, Size terms, Size *down, Term *lines, const Word **rows) {
  const bool lies_along = is_contiguous(p, DEPTH, OF_A);
  Size from[FEW_ROWS];
  offsets(p, ROWS, OF_A, 0, p->sizes[ROWS], from);
  if (!lies_along) offsets(p, DEPTH, OF_A, first, terms, down);
  for (Size r = 0; r < p->sizes[ROWS]; r++, lines += pieces(terms, TERMS) * TERMS)
    rows[r] = words_of_row(p->a + from[r] + (lies_along ? first : 0), lies_along ? NULL : down, terms, lines);
}

/* Add `count` words of the depth to the totals of some columns. The last vector steps back to stay inside B. */
INLINE void add_rows(int count, const Word *a, const B *b, const Size *given, Size columns, Sum *totals) {
  Vector factors[AT_ONCE];
  Size down[AT_ONCE];
  UNROLLED for (int k = 0; k < count * TERMS; k++) down[k] = given[k];
  UNROLLED for (int k = 0; k < count; k++) factors[k] = splat(a[k]);
  /* Rows that follow each other without a gap are too short for the processor to see a stream in each. */
  const bool fetches = count > 1 && down[1] - down[0] == columns;
  const size_t ahead = AT_ONCE * columns * sizeof(B) + FETCHED_BYTES;
  for (Size n = 0; n < columns; n += LANES) {
    UNROLLED for (size_t k = 0; k < AT_ONCE * LANES * sizeof(B); k += LINE)
      if (fetches) fetch_beyond(b + down[0] + AT_ONCE * n, ahead + k);
    Vector total = *(Vector *)(totals + n);
    const B *at = b + least(n, columns - LANES);
    UNROLLED for (int k = 0; k < count; k++) total = multiply_add(factors[k], across(at, down + k * TERMS), total);
    *(Vector *)(totals + n) = total;
  }
}

/* The columns of B are contiguous, so each of its rows is scaled and added. */
static void scaled_rows(const void *given, int part, int parts) {
  const Product *all = given;
  const Size height = all->sizes[ROWS], width = all->sizes[COLUMNS], depth = all->sizes[DEPTH];
  const Size spans = width <= SPAN ? 1 : pieces(width, MOST_SLICES * SPAN) * MOST_SLICES;
  const Size count = all->sizes[BATCH] * all->slices * spans, slice = pieces(depth, all->slices * AT_ONCE) * AT_ONCE;
  Size down[RUN * TERMS], to[FEW_ROWS];
  Term lines[FEW_ROWS * RUN * TERMS];
  const Word *rows[FEW_ROWS];
  for (Size at = start_of(count, part, parts); at < start_of(count, part + 1, parts); at++) {
    const Product p = item_of(all, at / spans / all->slices);
    const Size left = start_of(width, at % spans, spans), columns = start_of(width, at % spans + 1, spans) - left;
    const Size number = at / spans % all->slices, start = number * slice, end = least(start + slice, depth);
    const Size pitch = pieces(columns, LANES) * LANES, whole = columns / LANES * LANES;
    offsets(&p, ROWS, OF_C, 0, height, to);
    for (Size first = start; first < end; first += RUN * TERMS) {
      const Size terms = least(RUN * TERMS, end - first), words = pieces(terms, TERMS);
      read_rows(&p, first, terms, down, lines, rows);
      offsets(&p, DEPTH, OF_B, first, words * TERMS, down);
      memset(room, 0, height * pitch * sizeof(Sum));
      Size k = 0;
      for (; k + AT_ONCE / TERMS <= words; k += AT_ONCE / TERMS)
        for (Size r = 0; r < height; r++)
          add_rows(AT_ONCE / TERMS, rows[r] + k, p.b + left, down + k * TERMS, columns, room + r * pitch);
      for (; k < words; k++)
        for (Size r = 0; r < height; r++)
          add_rows(1, rows[r] + k, p.b + left, down + k * TERMS, columns, room + r * pitch);
      for (Size r = 0; r < height; r++) {
        Sum *restrict result = (number ? (Sum *)p.scratch + ((number - 1) * height + r) * width : p.c + to[r]) + left;
        Sum *restrict totals = room + r * pitch;
        memmove(totals + whole, totals + whole + pitch - columns, (columns - whole) * sizeof(Sum));
        if (first == start) memcpy(result, totals, columns * sizeof(Sum));
        else for (Size n = 0; n < columns; n++) result[n] += totals[n];
      }
    }
  }
}

/* The threads divide a narrow matrix by its rows, so that each reads one piece of memory. The cuts depend on the shape
 * alone, and so does the rounding. */
static void by_scaled_rows(Product *p, Share *share, bool is_large) {
  const Size height = p->sizes[ROWS], width = p->sizes[COLUMNS], slice = pieces(p->sizes[DEPTH], MOST_SLICES * AT_ONCE);
  if (is_large && p->sizes[BATCH] == 1 && width <= SPAN) {
    const Size slices = pieces(p->sizes[DEPTH], slice * AT_ONCE);
    if ((p->scratch = malloc(slices * height * width * sizeof(Sum)))) p->slices = slices;
  }
  share(scaled_rows, p);
  Size to[FEW_ROWS];
  offsets(p, ROWS, OF_C, 0, height, to);
  for (Size k = 0; k < (p->slices - 1) * height; k++) {
    Sum *restrict result = p->c + to[k % height], *restrict other = (Sum *)p->scratch + k * width;
    for (Size n = 0; n < width; n++) result[n] += other[n];
  }
  free(p->scratch);
}

/* The depth of B is contiguous, so each result is an inner product. */
static void inner_products(const void *given, int part, int parts) {
  enum { STEP = LANES * TERMS, LONGEST = 2048, COUNT = 4 };
  const Product *all = given;
  const Size height = all->sizes[ROWS], each = pieces(all->sizes[COLUMNS], COUNT), count = all->sizes[BATCH] * each;
  const Size pitch = all->axes[COLUMNS]->strides[OF_B];
  Size down[LONGEST], to[FEW_ROWS];
  const Word *rows[FEW_ROWS];
  for (Size at = start_of(count, part, parts), end = start_of(count, part + 1, parts), last; at < end; at = last) {
    const Size item = at / each;
    last = least(end, (item + 1) * each);
    const Product p = item_of(all, item);
    const Size right = least((last - item * each) * COUNT, p.sizes[COLUMNS]);
    offsets(&p, ROWS, OF_C, 0, height, to);
    for (Size first = 0; first < p.sizes[DEPTH]; first += LONGEST) {
      const Size terms = least(LONGEST, p.sizes[DEPTH] - first), whole = terms / STEP * STEP;
      read_rows(&p, first, terms, down, (Term *)room, rows);
      for (Size left = (at - item * each) * COUNT; left < right; left += COUNT)
        for (Size r = 0; r < height; r++) {
          const Term *a = (const Term *)rows[r];
          const B *b[COUNT];
          Vector totals[COUNT];
          UNROLLED for (int n = 0; n < COUNT; n++)
            b[n] = p.b + least(left + n, right - 1) * pitch + first, totals[n] = (Vector){0};
          for (Size k = 0; k < whole; k += STEP)
            UNROLLED for (int n = 0; n < COUNT; n++) {
              fetch_beyond(b[n] + k, COUNT * pitch * sizeof(B));
              totals[n] = multiply_add(*(const Vector *)(a + k), along(b[n] + k), totals[n]);
            }
          UNROLLED for (int n = 0; n < COUNT; n++) {
            Sum total = total_of(totals[n]);
            for (Size k = whole; k < terms; k++) total += a[k] * term(b[n][k]);
            if (left + n < right) p.c[to[r] + left + n] = first ? p.c[to[r] + left + n] + total : total;
          }
        }
    }
  }
}

/* Whether the product has been done. */
static bool streamed(Product *p, Share *share, bool is_large) {
  if (p->sizes[ROWS] > FEW_ROWS) return false;
  if (is_contiguous(p, COLUMNS, OF_B) && p->sizes[COLUMNS] >= LANES) by_scaled_rows(p, share, is_large);
  else if (is_contiguous(p, DEPTH, OF_B) && p->counts[COLUMNS] == 1) share(inner_products, p);
  else return false;
  return true;
}
