// What a compiled module and the engine know of each other.

namespace sim {

typedef unsigned long Address;

const unsigned kWarpThreads = 32;
const unsigned kSites = 2048;

// Memory that a load or store has already been allowed into during this launch.
struct Span {
  Address start, end;
  bool global;  // Whether other blocks can see it.
};

// Where a thread waits: 0 at the kernel's end, a positive number at a barrier, a negative one at a shuffle.
// The source line is in the bits above the lowest 20.
typedef long long Site;

struct Engine {
  unsigned thread, block, blocks, threads;
  bool arrived;  // The running thread has changed a counter, and has neither polled nor waited since.
  unsigned long long idleness;  // How much polling and sleeping there has been since global memory was last written.
  void (*wait)(Site site);
  void (*poll)();
  void (*sleep)();
  unsigned long long (*shuffle)(Site site, unsigned long long value, unsigned lane);
  void (*admit)(Span *span, Address address, Address size, Address alignment, bool write);
  void (*fail)(const char *format, ...);
  Span spans[kSites];  // By the address of the instruction, which nearly always stays within one allocation.
};

// Kinds are NumPy's letters, with 'P' for a pointer and 'V' for anything else. The target is what a pointer points to.
struct Parameter {
  int kind, size, target_kind, target_size;
};

struct Kernel {
  int parameter_count, parameter_bytes;
  const Parameter *parameters;
  void (*run)(void *const *arguments);
  Engine **engine;
  const char *image_start;
  char *shared_start, *image_end;
};

}  // namespace sim
