// What modules call. It is compiled after abi.h and apart from them, as it would take a third of each one's build.
//
// A module is compiled with the thread sanitiser's instrumentation but not linked with its library. The calls that
// the compiler puts before each load and store land here instead, and are checked against the live allocations.

// The whole process sees these names. The linker's prefix keeps them from those of a real sanitiser.
#define SIM_HOOK(Result, name) extern "C" Result __wrap___##name

namespace sim {
inline namespace cudaep_hooks {

Engine *engine;

unsigned thread() { return engine->thread; }
unsigned block() { return engine->block; }
unsigned blocks() { return engine->blocks; }
unsigned threads() { return engine->threads; }

void barrier(Site site) { engine->wait(site); }
void sleep() { engine->sleep(); }
void arrive() { engine->arrived = true; }

unsigned long long shuffle_bits(Site site, unsigned mask, unsigned long long bits, unsigned lane) {
  if (mask != 0xffffffffu) engine->fail("shuffles with the partial mask %#x are not simulated", mask);
  return engine->shuffle(-site, bits, lane);
}

void require_aligned(const void *vector, Address size) {
  if ((Address)vector % size) engine->fail("misaligned access of %lu bytes at %p", size, vector);
}

}  // namespace cudaep_hooks
}  // namespace sim

// Loads and stores.

#define SIM_CHECK(pointer, size, alignment, write)                                                        \
  const sim::Address address = (sim::Address)pointer;                                                     \
  sim::Span *span = &sim::engine->spans[(sim::Address)__builtin_return_address(0) / 4 % sim::kSites];     \
  if (address < span->start || address >= span->end || span->end - address < size || address % alignment) \
    sim::engine->admit(span, address, size, alignment, write);                                            \
  if (write && span->global) sim::engine->idleness = 0;

// A 16-byte access may be a struct of two 8-byte members. Vectors check their own alignment.
#define SIM_ACCESS(size, alignment)                                                                      \
  SIM_HOOK(void, tsan_read##size)(void *pointer) { SIM_CHECK(pointer, size, alignment, false) }          \
  SIM_HOOK(void, tsan_write##size)(void *pointer) { SIM_CHECK(pointer, size, alignment, true) }          \
  SIM_HOOK(void, tsan_unaligned_read##size)(void *pointer) { SIM_CHECK(pointer, size, 1, false) }        \
  SIM_HOOK(void, tsan_unaligned_write##size)(void *pointer) { SIM_CHECK(pointer, size, 1, true) }        \
  SIM_HOOK(void, tsan_volatile_write##size)(void *pointer) { SIM_CHECK(pointer, size, alignment, true) } \
  SIM_HOOK(void, tsan_volatile_read##size)(void *pointer) {                                              \
    SIM_CHECK(pointer, size, alignment, false)                                                           \
    if (span->global) sim::engine->poll();                                                               \
  }
SIM_ACCESS(1, 1) SIM_ACCESS(2, 2) SIM_ACCESS(4, 4) SIM_ACCESS(8, 8) SIM_ACCESS(16, 8)
SIM_HOOK(void, tsan_read_range)(void *pointer, long size) { SIM_CHECK(pointer, (sim::Address)size, 1, false) }
SIM_HOOK(void, tsan_write_range)(void *pointer, long size) { SIM_CHECK(pointer, (sim::Address)size, 1, true) }
SIM_HOOK(void, tsan_init)() {}

// Only clang calls these.
SIM_HOOK(void, tsan_func_entry)(void *) {}
SIM_HOOK(void, tsan_func_exit)() {}
SIM_HOOK(void *, tsan_memset)(void *to, int value, unsigned long size) {
  __wrap___tsan_write_range(to, size);
  for (unsigned long i = 0; i < size; ++i) static_cast<volatile char *>(to)[i] = value;
  return to;
}
SIM_HOOK(void *, tsan_memcpy)(void *to, const void *from, unsigned long size) {
  __wrap___tsan_read_range(const_cast<void *>(from), size);
  __wrap___tsan_write_range(to, size);
  for (unsigned long i = 0; i < size; ++i) static_cast<volatile char *>(to)[i] = static_cast<const char *>(from)[i];
  return to;
}

// An index beyond a local or `__shared__` array, whose neighbours are valid memory.
SIM_HOOK(void, ubsan_handle_out_of_bounds)(void *place, void *index) {
  struct Place { const char *file; unsigned line; };
  const unsigned line = static_cast<Place *>(place)->line;
  sim::engine->fail("index %ld is out of bounds for the array at line %u", (long)index, line);
}

// Only the compiler knows that a struct is `alignas(16)`, and a GPU's would move it in one access of that width.
SIM_HOOK(void, ubsan_handle_type_mismatch_v1_abort)(void *place, void *pointer) {
  struct Place { const char *file; unsigned line, column; const void *type; unsigned char log_alignment, kind; };
  const Place &at = *static_cast<Place *>(place);
  const char *access = at.kind == 0 ? "read" : at.kind == 1 ? "write" : "access";
  sim::engine->fail("misaligned %s of %d bytes at %p, at line %u", access, 1 << at.log_alignment, pointer, at.line);
}
