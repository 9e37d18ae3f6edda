/* A stable sort, largest first. A row is cut into runs, each of which keeps its `count` largest keys at most.
 * Each function is the share of block `block` of `blocks`. It stores no keys if `keys` is null. */

/* A bitonic network, with a key in each thread. A block sorts one tile, or several short rows side by side. */
template <typename Key>
INLINE void sort_tiles(long long block, long long blocks, long long rows, long long length, long long count, Key *keys,
                       long long *positions, const Key *given) {
  int levels = 0;
  while (1 << levels < minimum(length, THREADS)) levels++;
  const long long tiles = (length + THREADS - 1) / THREADS, kept = minimum(count, THREADS);
  const int lane = threadIdx.x & ((1 << levels) - 1), at_once = THREADS >> levels;
  Key *const their_keys = (Key *)staging;
  int *const their_lanes = (int *)(their_keys + THREADS);
  static_assert(THREADS * (sizeof(Key) + sizeof(int)) <= STAGING_BYTES, "a tile must fit");
#pragma unroll 1
  for (long long first = block * at_once; first < rows * tiles; first += blocks * at_once) {
    const long long tile = first + (threadIdx.x >> levels), row = quotient(tile, tiles);
    const long long start = (tile - row * tiles) * THREADS;
    const bool exists = row < rows && start + lane < length;
    /* Padding has the lowest key and the last lanes, so it stays last. */
    Key key = exists ? given[row * length + start + lane] : (Key)(1ull << (8 * sizeof(Key) - 1));
    int from = lane;
#pragma unroll
    for (int size = 2; size <= THREADS; size *= 2) {
      if (size > 1 << levels) break;
#pragma unroll
      for (int apart = size / 2; apart; apart /= 2) {
        Key other;
        int other_from;
        if (apart < 32) {
          other = __shfl_xor_sync(0xffffffffu, key, apart), other_from = __shfl_xor_sync(0xffffffffu, from, apart);
        } else {
          their_keys[threadIdx.x] = key, their_lanes[threadIdx.x] = from;
          BARRIER;
          other = their_keys[threadIdx.x ^ apart], other_from = their_lanes[threadIdx.x ^ apart];
          BARRIER;
        }
        const bool wants_earlier = !(lane & apart) == !(lane & size);
        const bool is_earlier = (other > key) | ((other == key) & (other_from < from));
        if (is_earlier == wants_earlier) key = other, from = other_from;
      }
    }
    if (exists && lane < kept) {
      positions[tile * kept + lane] = start + from;
      if (keys) keys[tile * kept + lane] = key;
    }
  }
}

/* Every WAYS runs of `span` keys become one. A key's place there is the number of keys before it in each of them,
 * which binary searches find. They take their steps together, so that their loads overlap. */
template <typename Key, int WAYS>
INLINE void merge_runs(long long block, long long blocks, long long rows, long long length, long long count, Key *keys,
                       long long *positions, const Key *given, const long long *given_positions, long long span) {
  const long long runs = (length + span - 1) / span, merged = (runs + WAYS - 1) / WAYS;
  const long long kept = minimum(count, span), kept_merged = minimum(count, span * WAYS);
  long long longest_step = 1;
  while (2 * longest_step <= kept) longest_step *= 2;
#pragma unroll 1
  for (long long item = block * THREADS + threadIdx.x; item < rows * runs * kept; item += blocks * THREADS) {
    const long long own = quotient(item, kept), row = quotient(own, runs), run = own - row * runs;
    const long long group = quotient(run, WAYS), first = group * WAYS;
    if (run * span + item - own * kept >= length) continue;
    const Key key = given[item];
    const Key *const start = given + (row * runs + first) * kept;
    long long before[WAYS] = {};
#pragma unroll 1
    for (long long step = longest_step; step; step /= 2) {
#pragma unroll
      for (int way = 0; way < WAYS; way++) {
        const long long next = before[way] + step;
        const bool exists = next <= minimum(kept, length - (first + way) * span) && first + way != run;
        const Key other = exists ? start[way * kept + next - 1] : key;
        if (exists & (first + way < run ? other >= key : other > key)) before[way] = next;
      }
    }
    long long place = item - own * kept;
#pragma unroll
    for (int way = 0; way < WAYS; way++) place += before[way];
    if (place < kept_merged) {
      place += (row * merged + group) * kept_merged;
      positions[place] = given_positions[item];
      if (keys) keys[place] = key;
    }
  }
}
