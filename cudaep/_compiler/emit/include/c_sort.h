/* The positions of the `count` largest keys, largest first and stable. No way needs memory beyond the result's. */

#define SHORT_ROW 96
#define KEYS_PER_HEAP_ITEM 128

/* Half of a position in the result. Until the end, the result holds two arrays of these. */
typedef unsigned __attribute__((may_alias)) Narrow;

#define DEFINE_SORT(NAME, KEY, UNSIGNED)                                                                     \
  /* Short rows: a key's place is the number of keys that come before it. */                                 \
  INLINE void NAME##_by_rank(long long *result, const KEY *keys, int length, int count) {                    \
    KEY padded[SHORT_ROW];                                                                                   \
    for (int at = 0; at < (length + 15) / 16 * 16; at++) padded[at] = at < length ? keys[at] : 0;            \
    for (int first = 0; first < length; first += 16) {                                                       \
      KEY places[16] = {0};                                                                                  \
      for (int other = 0; other < length; other++) {                                                         \
        const KEY key = keys[other], lanes_before = other - first;                                           \
        _Pragma("omp simd") for (KEY lane = 0; lane < 16; lane++) places[lane] +=                            \
            (key > padded[first + lane]) | ((key == padded[first + lane]) & (lane > lanes_before));          \
      }                                                                                                      \
      for (int lane = 0; lane < 16 && first + lane < length; lane++)                                         \
        if (places[lane] < count) result[places[lane]] = first + lane;                                       \
    }                                                                                                        \
  }                                                                                                          \
                                                                                                             \
  /* A few of many: a heap with the worst on top. */                                                         \
  INLINE bool NAME##_worse(const KEY *keys, long long a, long long b) {                                      \
    return (keys[a] < keys[b]) | ((keys[a] == keys[b]) & (a > b));                                           \
  }                                                                                                          \
  OUTLINE void NAME##_sink(const KEY *keys, long long *heap, long long size, long long at, long long item) { \
    for (long long child; (child = 2 * at + 1) < size; at = child) {                                         \
      child += child + 1 < size && NAME##_worse(keys, heap[child + 1], heap[child]);                         \
      if (!NAME##_worse(keys, heap[child], item)) break;                                                     \
      heap[at] = heap[child];                                                                                \
    }                                                                                                        \
    heap[at] = item;                                                                                         \
  }                                                                                                          \
  INLINE void NAME##_by_heap(long long *heap, const KEY *keys, long long length, long long count) {          \
    for (long long at = count - 1; at >= 0; at--) NAME##_sink(keys, heap, count, at, at);                    \
    KEY worst = keys[heap[0]];                                                                               \
    for (long long item = count; item < length; item++)                                                      \
      if (RARELY(keys[item] > worst)) NAME##_sink(keys, heap, count, 0, item), worst = keys[heap[0]];        \
    for (long long size = count - 1; size > 0; size--) {                                                     \
      const long long item = heap[size];                                                                     \
      heap[size] = heap[0];                                                                                  \
      NAME##_sink(keys, heap, size, 0, item);                                                                \
    }                                                                                                        \
  }                                                                                                          \
                                                                                                             \
  /* The `count` largest in their given order, by bisection for the least of them. It writes one more. */    \
  INLINE void NAME##_select(Narrow *chosen, const KEY *keys, long long length, long long count) {            \
    KEY low = keys[0], high = keys[0];                                                                       \
    _Pragma("omp simd reduction(min : low) reduction(max : high)") for (long long at = 0; at < length; at++) \
      low = keys[at] < low ? keys[at] : low, high = keys[at] > high ? keys[at] : high;                       \
    long long above_high = 0;                                                                                \
    while (low < high && above_high < count) {                                                               \
      const KEY middle = (KEY)((UNSIGNED)low + ((UNSIGNED)high - (UNSIGNED)low) / 2);                        \
      KEY above = 0;                                                                                         \
      _Pragma("omp simd reduction(+ : above)") for (long long at = 0; at < length; at++)                     \
        above += keys[at] > middle;                                                                          \
      if (above > count) low = middle + 1;                                                                   \
      else high = middle, above_high = above;                                                                \
    }                                                                                                        \
    long long ties = count - above_high, found = 0;                                                          \
    for (long long at = 0; at < length; at++) {                                                              \
      chosen[found] = at;                                                                                    \
      found += keys[at] > high;                                                                              \
      if (RARELY(keys[at] == high) && ties) ties--, found++;                                                 \
    }                                                                                                        \
  }                                                                                                          \
                                                                                                             \
  /* Otherwise: a selection, and a radix sort from the lowest byte up. */                                    \
  INLINE void NAME##_by_radix(long long *result, const KEY *keys, long long length, long long count) {       \
    Narrow *from = (Narrow *)result, *to = from + count;                                                     \
    if (count < length) NAME##_select(from, keys, length, count);                                            \
    else _Pragma("omp simd") for (long long at = 0; at < count; at++) from[at] = at;                         \
    const UNSIGNED flip = (UNSIGNED)-1 / 2; /* Makes the largest key the least unsigned number. */           \
    unsigned starts[sizeof(KEY)][256] = {{0}};                                                               \
    for (long long at = 0; at < count; at++) {                                                               \
      const UNSIGNED key = keys[from[at]] ^ flip;                                                            \
      _Pragma("GCC unroll 8") for (unsigned byte = 0; byte < sizeof(KEY); byte++)                            \
        starts[byte][key >> 8 * byte & 255]++;                                                               \
    }                                                                                                        \
    for (unsigned byte = 0; byte < sizeof(KEY); byte++) {                                                    \
      unsigned *const next = starts[byte];                                                                   \
      if (next[(keys[from[0]] ^ flip) >> 8 * byte & 255] == count) continue;                                 \
      for (unsigned digit = 0, total = 0; digit < 256; digit++) {                                            \
        const unsigned these = next[digit];                                                                  \
        next[digit] = total, total += these;                                                                 \
      }                                                                                                      \
      for (long long at = 0; at < count; at++) {                                                             \
        const unsigned item = from[at];                                                                      \
        to[next[(keys[item] ^ flip) >> 8 * byte & 255]++] = item;                                            \
      }                                                                                                      \
      Narrow *const sorted = to;                                                                             \
      to = from, from = sorted;                                                                              \
    }                                                                                                        \
    /* Widening goes away from the half that it reads, so it overwrites only what it has read. */            \
    if (from > to) for (long long at = 0; at < count; at++) result[at] = from[at];                           \
    else for (long long at = count - 1; at >= 0; at--) result[at] = from[at];                                \
  }                                                                                                          \
                                                                                                             \
  OUTLINE void NAME(long long *result, const KEY *keys, long long length, long long count) {                 \
    if (count == 0) return;                                                                                  \
    if (length >> 31 || count * minimum(2 * count, KEYS_PER_HEAP_ITEM) <= length)                            \
      return NAME##_by_heap(result, keys, length, count);                                                    \
    if (length <= SHORT_ROW) return NAME##_by_rank(result, keys, length, count);                             \
    KEY rises = 0;                                                                                           \
    _Pragma("omp simd reduction(+ : rises)") for (long long at = 1; at < length; at++)                       \
      rises += keys[at] > keys[at - 1];                                                                      \
    if (rises) return NAME##_by_radix(result, keys, length, count);                                          \
    _Pragma("omp simd") for (long long at = 0; at < count; at++) result[at] = at;                            \
  }

DEFINE_SORT(sort_int32, int, unsigned)
DEFINE_SORT(sort_int64, long long, unsigned long long)
