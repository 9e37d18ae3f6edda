/* The library's one function, which generated code calls. */

enum { TERMS_WORTH_THREADS = 1 << 19, TERMS_PER_LOAD = 8 };

static void alone(Task *task, const void *arguments) { task(arguments, 0, 1); }

/* `operands` are A, B, for blocks their scales and any zero points, and the result. `sizes` are how many axes each
 * group has, then those axes, and for blocks the bits and the block's length. */
void cudaep_gemm(Share *share, void *const *operands, int operand_count, const Size *sizes) {
  Product p = {operands[0], operands[1], operands[operand_count - 1], .slices = 1};
  const Axis *axis = (const Axis *)(sizes + GROUPS);
  for (int group = 0; group < GROUPS; group++) {
    p.axes[group] = axis, p.counts[group] = sizes[group], p.sizes[group] = 1;
    for (Size k = 0; k < sizes[group]; k++) p.sizes[group] *= axis++->extent;
  }
  if (!p.sizes[BATCH] || !p.sizes[ROWS] || !p.sizes[COLUMNS]) return;
  if (!p.sizes[DEPTH]) {
    for (Size k = 0, to; k < p.sizes[BATCH] * p.sizes[ROWS]; k++) {
      offsets(&p, ROWS, OF_C, k % p.sizes[ROWS], 1, &to);
      memset(item_of(&p, k / p.sizes[ROWS]).c + to, 0, p.sizes[COLUMNS] * sizeof(Sum));
    }
    return;
  }
#ifdef IN_BLOCKS
  p.scales = operands[2], p.zeros = operand_count > 4 ? operands[3] : NULL;
  p.bits = ((const Size *)axis)[0], p.block = ((const Size *)axis)[1], p.blocks = pieces(p.sizes[DEPTH], p.block);
#endif
  const double loaded = (double)p.sizes[BATCH] * p.sizes[COLUMNS] * p.sizes[DEPTH];
  const bool is_large = loaded * (p.sizes[ROWS] + TERMS_PER_LOAD) >= TERMS_WORTH_THREADS;
  if (!is_large) share = alone;
  if (!streamed(&p, share, is_large)) in_tiles(&p, share);
}
