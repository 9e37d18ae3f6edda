/* A product's operands, whose batch, rows, columns and depth may each be several strided axes. */

enum { BATCH, ROWS, COLUMNS, DEPTH, GROUPS };
enum { OF_A, OF_B, OF_C };

typedef struct { Size extent, strides[3]; } Axis;
typedef void Task(const void *arguments, int part, int parts);
typedef void Share(Task *task, const void *arguments);

typedef struct {
  const A *a;
  const B *b;
  Sum *c; /* Its columns lie side by side. */
  const Axis *axes[GROUPS];
  Size counts[GROUPS], sizes[GROUPS];
  void *scratch;
  Size slices; /* Into how many the depth is cut, each with its own result in `scratch`. */
#ifdef IN_BLOCKS
  const float *scales;
  const unsigned char *zeros;
  Size bits, block, blocks;
#endif
} Product;

/* The offsets in one operand of `count` positions of a group. Beyond its end, the last position repeats. */
OUTLINE void offsets(const Product *p, int group, int operand, Size first, Size count, Size *found) {
  const Axis *axes = p->axes[group];
  const Size last = p->counts[group] - 1, wanted = least(count, p->sizes[group] - first);
  const Size extent = last < 0 ? 1 : axes[last].extent, step = last < 0 ? 0 : axes[last].strides[operand];
  Size done = 0, line = last > 0 ? first / extent : 0, at = first - line * extent;
  for (; done < wanted; line++, at = 0) {
    Size start = 0, rest = line;
    for (Size k = last - 1; k > 0; k--)
      start += rest % axes[k].extent * axes[k].strides[operand], rest /= axes[k].extent;
    if (last > 0) start += rest * axes[0].strides[operand];
    for (; at < extent && done < wanted; at++) found[done++] = start + at * step;
  }
  for (; done < count; done++) found[done] = found[wanted - 1];
}

INLINE bool is_contiguous(const Product *p, int group, int operand) {
  Size covered = 1;
  for (Size k = p->counts[group] - 1; k >= 0; covered *= p->axes[group][k--].extent)
    if (p->axes[group][k].strides[operand] != covered && p->axes[group][k].extent != 1) return false;
  return true;
}

/* The product of one item of the batch. */
OUTLINE Product item_of(const Product *p, Size item) {
  Product one = *p;
  for (Size k = p->counts[BATCH] - 1; k >= 0; k--) {
    const Axis *axis = &p->axes[BATCH][k];
    const Size at = k ? item % axis->extent : item;
    one.a += at * axis->strides[OF_A], one.b += at * axis->strides[OF_B], one.c += at * axis->strides[OF_C];
    if (k) item /= axis->extent;
  }
  return one;
}

/* Some terms of one row of A in whole words: where they lie if they can be, and else in `line`.
 * `down` has their offsets, or is null if they are contiguous. */
INLINE const Word *words_of_row(const A *a, const Size *down, Size terms, Term *restrict line) {
  if (!down && sizeof(Term) == sizeof(A) && terms % TERMS == 0) return (const Word *)a;
  if (down) for (Size k = 0; k < terms; k++) line[k] = a[down[k]];
  else for (Size k = 0; k < terms; k++) line[k] = a[k];
  for (Size k = terms; k % TERMS; k++) line[k] = 0;
  return (const Word *)line;
}

/* Ask for a cache line, which need not exist. */
enum { LINE = 64 };
INLINE void fetch_beyond(const void *start, size_t bytes) { __builtin_prefetch((const void *)((size_t)start + bytes)); }

/* Where part `part` of `parts` starts among `count` things. */
INLINE Size start_of(Size count, int part, int parts) { return count * part / parts; }

/* Each thread's room for packed factors, which fits the second-level cache. */
enum { ROOM_WORDS = (1 << 17) / sizeof(Sum) };
static _Thread_local Sum room[ROOM_WORDS] __attribute__((aligned(64)));

/* A result is a sum of totals over at most so many words. */
enum { RUN = 256 };
