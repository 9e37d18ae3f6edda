/* Random products for one of the CPU's libraries, whose source precedes this. It prints how many were right.
 *
 * Each operand has an allocation of exactly its size, for ASan. The arguments are the first seed and the count. */

#include <math.h>
#include <stdio.h>

static unsigned long long state;
static Size below(Size end) { return ((state = state * 6364136223846793005u + 1442695040888963407u) >> 33) % end; }
#define ONE_OF(...) ((const Size[]){__VA_ARGS__})[below(sizeof((const Size[]){__VA_ARGS__}) / sizeof(Size))]

static int threads;
static void backwards(Task *task, const void *arguments) {
  for (int part = 4 * threads; part--;) task(arguments, part, 4 * threads);
}

static Axis axes[3 * GROUPS];
static int group_of[3 * GROUPS], axis_count;
static Size counts[GROUPS], totals[GROUPS], bits, block;

static void add_group(int group, Size size, int count) {
  counts[group] = size == 1 && below(2) ? 0 : count, totals[group] = 1;
  for (int k = counts[group]; k--;) {
    const Size extent = k ? 1 + below(4) : (size + totals[group] - 1) / totals[group];
    group_of[axis_count] = group, axes[axis_count++] = (Axis){extent}, totals[group] *= extent;
  }
}

/* Give an operand strides, with the group `inner` innermost. It takes `*size` elements, and starts at the result. */
static Size lay_out(int operand, int absent, int inner, bool is_tidy, Size *size) {
  Size start = 0, step = 1;
  *size = 1;
  for (int pass = 0; pass < 2; pass++)
    for (int k = axis_count; k--;) {
      if (group_of[k] == absent || (group_of[k] == inner) == pass) continue;
      const bool is_free = !is_tidy && !(operand == OF_C && !pass);
      const Size extent = axes[k].extent, kind = is_free ? below(8) : 7;
      if (kind == 0) step += 1 + below(3);
      /* Axes that repeat and that overlap are those of a broadcast and of a convolution's windows. */
      const Size stride = operand != OF_C && kind == 1 ? 0 : operand != OF_C && kind == 2 ? 1 + below(2) : step;
      axes[k].strides[operand] = kind == 3 ? -stride : stride;
      if (extent) *size += (extent - 1) * stride, start += kind == 3 ? (extent - 1) * stride : 0, step *= extent;
    }
  return start;
}

static Size *offsets_of(int group, int operand) {
  Size *found = calloc(totals[group] + 1, sizeof(Size));
  for (Size at = 0; at < totals[group]; at++)
    for (Size k = axis_count - 1, rest = at; k >= 0; k--)
      if (group_of[k] == group) found[at] += rest % axes[k].extent * axes[k].strides[operand], rest /= axes[k].extent;
  return found;
}

static void draw_shape(void) {
  Size batch, rows, columns, depth;
  do {
    batch = ONE_OF(1, 1, 1, 1, 2, 5), rows = ONE_OF(1, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 17, 50, 259, 1 + below(99));
    columns = ONE_OF(1, 2, 3, 7, 8, 9, 15, 16, 17, 33, 48, 49, 257, 1600, 4096, 4097, 33000, 1 + below(700));
    depth = ONE_OF(1, 2, 3, 5, 8, 31, 64, 65, 256, 257, 513, 1024, 1027, 2048, 2051, 4500, 1 + below(700));
  } while (batch * rows * columns * depth > 2000000);
  if (!below(30)) *(below(2) ? &depth : below(2) ? &rows : below(2) ? &columns : &batch) = 0;
  axis_count = 0;
#ifdef IN_BLOCKS
  bits = ONE_OF(2, 4, 4, 8), block = 16 << below(6);
  const Size sizes[] = {1, rows, columns, pieces(depth, block) * block};
  for (int group = 0; group < GROUPS; group++) add_group(group, sizes[group], group != BATCH);
#else
  const Size sizes[] = {batch, rows, columns, depth};
  for (int group = 0; group < GROUPS; group++) add_group(group, sizes[group], ONE_OF(1, 1, 1, 2, 3));
#endif
}

#define IS_EXACT ((Sum)0.5 == 0)
static double factor(void) { return IS_EXACT ? below(256) : below(2001) / 1000.0 - 1; }

static bool is_right(void) {
  draw_shape();
  Size size_a, size_b, size_c, sizes[GROUPS + 4 * 3 * GROUPS + 2];
  const Size start_a = lay_out(OF_A, COLUMNS, below(4) ? DEPTH : ROWS, below(2), &size_a);
  const Size start_c = lay_out(OF_C, DEPTH, COLUMNS, below(2), &size_c);
#ifdef IN_BLOCKS
  const Size start_b = 0, blocks = totals[COLUMNS] * totals[DEPTH] / block;
  size_b = blocks * block * bits / 8;
  for (int k = 0; k < axis_count; k++)
    axes[k].strides[OF_B] = group_of[k] == COLUMNS ? totals[DEPTH] * bits / 8 : group_of[k] == DEPTH;
  float *scales = malloc(blocks * sizeof(float));
  unsigned char *zeros = below(2) ? malloc(blocks) : NULL;
  for (Size k = 0; k < blocks; k++) scales[k] = factor();
  for (Size k = 0; zeros && k < blocks; k++) zeros[k] = below(1 << bits);
  if (blocks && !below(3)) scales[below(blocks)] = NAN;
#else
  const Size start_b = lay_out(OF_B, ROWS, below(3) ? COLUMNS : DEPTH, below(2), &size_b);
#endif
  A *a = malloc(size_a * sizeof(A));
  B *b = malloc(size_b * sizeof(B));
  Sum *c = malloc(size_c * sizeof(Sum)), *again = malloc(size_c * sizeof(Sum));
  for (Size k = 0; k < size_a; k++) a[k] = IS_EXACT ? (A)below(256) : factor();
  for (Size k = 0; k < size_b; k++) b[k] = sizeof(B) == 1 ? (B)below(256) : factor();
#ifndef OF_BYTES
  if (!below(3)) a[below(2) ? size_a - 1 : below(size_a)] = below(2) ? NAN : INFINITY;
#ifndef IN_BLOCKS
  if (!below(3)) b[below(2) ? size_b - 1 : below(size_b)] = below(2) ? NAN : -INFINITY;
#endif
#endif
  memcpy(sizes, counts, sizeof counts);
  memcpy(sizes + GROUPS, axes, axis_count * sizeof(Axis));
  sizes[GROUPS + 4 * axis_count] = bits, sizes[GROUPS + 4 * axis_count + 1] = block;
  for (int run = 0; run < 2; run++) {
    Sum *result = memset(run ? again : c, 0x55, size_c * sizeof(Sum));
    void *operands[5] = {a + start_a, b + start_b};
    int count = 2;
#ifdef IN_BLOCKS
    operands[count++] = scales;
    if (zeros) operands[count++] = zeros;
#endif
    operands[count++] = result + start_c, threads = 2 + below(7);
    cudaep_gemm(run ? backwards : alone, operands, count, sizes);
  }
  bool right = true;
  for (Size k = 0; k < size_c; k++)
    right &= !memcmp(c + k, again + k, sizeof(Sum)) || (isnan(1.0 * c[k]) && isnan(1.0 * again[k]));

  Size *at[GROUPS][3];
  for (int k = 0; k < 3 * GROUPS; k++) at[k / 3][k % 3] = offsets_of(k / 3, k % 3);
  for (Size point = 0; point < totals[BATCH] * totals[ROWS] * totals[COLUMNS]; point++) {
    const Size n = point % totals[COLUMNS], line = point / totals[COLUMNS], r = line % totals[ROWS];
    const Size item = line / totals[ROWS];
    const A *row = a + start_a + at[BATCH][OF_A][item] + at[ROWS][OF_A][r];
    const B *column = b + start_b + at[BATCH][OF_B][item] + at[COLUMNS][OF_B][n];
    double sum = 0, reach = 0;
    for (Size k = 0; k < totals[DEPTH]; k++) {
      const double x = row[at[DEPTH][OF_A][k]];
#ifdef IN_BLOCKS
      const Size own = (n * totals[DEPTH] + k) / block, code = column[k * bits / 8] >> k * bits % 8 & ((1 << bits) - 1);
      sum += x * (code - (zeros ? zeros[own] : 1 << (bits - 1))) * scales[own];
      reach += fabs(x * scales[own]) * (1 << bits);
#else
      sum += x * column[at[DEPTH][OF_B][k]], reach += fabs(x * column[at[DEPTH][OF_B][k]]);
#endif
    }
    Sum *found = c + start_c + at[BATCH][OF_C][item] + at[ROWS][OF_C][r] + at[COLUMNS][OF_C][n];
    /* A run has up to 256 roundings, each of half a unit in the last place. */
    if (IS_EXACT) right &= *found == (Sum)(Size)sum;
    else if (isfinite(sum)) right &= fabs(*found - sum) <= reach * (sizeof(Sum) == 4 ? 0x1p-16 : 0x1p-40);
    else right &= isnan(sum) ? isnan(1.0 * *found) : *found == sum;
    memset(found, 0x55, sizeof(Sum));
  }
  for (size_t k = 0; k < size_c * sizeof(Sum); k++) right &= ((unsigned char *)c)[k] == 0x55;
  for (int k = 0; k < 3 * GROUPS; k++) free(at[k / 3][k % 3]);
#ifdef IN_BLOCKS
  free(scales), free(zeros);
#endif
  free(a), free(b), free(c), free(again);
  return right;
}

int main(int count, char **arguments) {
  int right = 0;
  for (int first = atoi(arguments[1]), seed = first; seed < first + atoi(arguments[count - 1]); seed++) {
    state = seed * 0x9e3779b97f4a7c15u;
    if (is_right()) right++;
    else printf("seed %d: %lld of %lld x %lld, %lld deep\n", seed, totals[0], totals[1], totals[2], totals[3]);
  }
  printf("%d right\n", right);
}
