/* The positions of the `count` largest keys, largest first and stable, by way of a heap with the worst on top. */
#define DEFINE_SORT(NAME, KEY)                                                                       \
  INLINE bool NAME##_worse(const KEY *keys, long long a, long long b) {                              \
    return keys[a] < keys[b] || (keys[a] == keys[b] && a > b);                                       \
  }                                                                                                  \
  OUTLINE void NAME##_sink(const KEY *keys, long long *heap, long long size, long long at, long long item) { \
    for (long long child; (child = 2 * at + 1) < size; at = child) {                                 \
      child += child + 1 < size && NAME##_worse(keys, heap[child + 1], heap[child]);                 \
      if (!NAME##_worse(keys, heap[child], item)) break;                                             \
      heap[at] = heap[child];                                                                        \
    }                                                                                                \
    heap[at] = item;                                                                                 \
  }                                                                                                  \
  OUTLINE void NAME(long long *heap, const KEY *keys, long long length, long long count) {           \
    if (count == 0) return;                                                                          \
    for (long long at = count - 1; at >= 0; at--) NAME##_sink(keys, heap, count, at, at);            \
    for (long long item = count; item < length; item++)                                              \
      if (keys[item] > keys[heap[0]]) NAME##_sink(keys, heap, count, 0, item);                       \
    for (long long size = count - 1; size > 0; size--) {                                             \
      const long long item = heap[size];                                                             \
      heap[size] = heap[0];                                                                          \
      NAME##_sink(keys, heap, size, 0, item);                                                        \
    }                                                                                                \
  }

DEFINE_SORT(sort_int8, signed char)
DEFINE_SORT(sort_int16, signed short)
DEFINE_SORT(sort_int32, signed int)
DEFINE_SORT(sort_int64, signed long long)
DEFINE_SORT(sort_uint8, unsigned char)
DEFINE_SORT(sort_uint16, unsigned short)
DEFINE_SORT(sort_uint32, unsigned int)
DEFINE_SORT(sort_uint64, unsigned long long)
