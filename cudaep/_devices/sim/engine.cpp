// Runs a launch, with one fiber for each thread. It is compiled after abi.h and fibers.h.
//
// A warp runs until it reaches a barrier before the next one starts, and a thread until it reaches a barrier or a
// shuffle. That is as far apart as CUDA lets threads drift, so a missing barrier shows in one order or the other.
// Blocks drift as far: each runs to its end, or in a cooperative launch until it has to wait for the others.

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include <map>
#include <vector>

using namespace sim;

namespace {

const Address kGuardBytes = 64 << 10;
const Address kStackBytes = 640 << 10;  // CUDA allows a thread 512 KiB of local memory.
const Address kSlotBytes = kGuardBytes + kStackBytes;
const Address kNearby = 1 << 16;

// A launch is stuck after 2^16 sleeps or 2^26 polls in which nobody wrote to global memory.
const unsigned long long kSleepIdleness = 1 << 10, kMostIdleness = 1 << 26;

struct Allocation {
  Address size;
  bool pinned;
};

// Python's garbage collector may free an allocation on another thread while a launch runs.
pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;
auto &allocations = *new std::map<Address, Allocation>;

// The pinned allocations that the last launch touched, as they were before it did.
struct Touch {
  Address start;
  std::vector<char> before;
};
std::vector<Touch> touches;

struct Block {
  unsigned index;
  bool finished;
  unsigned turn;  // Threads run in the order of their turns.
  Site warp_site, block_site;
  unsigned round_parity;
  unsigned long long shuffled[2][kWarpThreads];
  std::vector<Fiber> fibers;
  std::vector<char> shared;  // Where its shared memory is kept while another block's is in the module.
};

Engine engine;
const Kernel *kernel;
void *const *arguments;
bool descending, cooperative;
char *stacks;
Address stack_count;
std::vector<Block> resident;
Span unasked;  // What the launch leaves of the module's array for dynamic shared memory.
Block *running;
Fiber launcher;

sigjmp_buf escape;
pthread_t launching_thread;
char message[512];

unsigned thread_of(unsigned position) { return descending ? engine.threads - 1 - position : position; }

[[noreturn]] void fail(const char *format, ...) {
  const int length = snprintf(message, sizeof message, "block %u, thread %u: ", engine.block, engine.thread);
  va_list details;
  va_start(details, format);
  vsnprintf(message + length, sizeof message - length, format, details);
  va_end(details);
  siglongjmp(escape, 1);
}

// Scheduling.

const char *describe(Site site, char (&text)[64]) {
  if (!site) return "the end of the kernel";
  snprintf(text, sizeof text, "the %s at line %lld", site > 0 ? "barrier" : "shuffle", (site > 0 ? site : -site) >> 20);
  return text;
}

[[noreturn]] void diverged(Site site, Site expected, unsigned other_turn) {
  char ours[64], theirs[64];
  fail("divergent barrier: it reached %s, but thread %u reached %s", describe(site, ours), thread_of(other_turn),
       describe(expected, theirs));
}

void wait(Site site) {
  Block &block = *running;
  const unsigned current = block.turn, lane = current % kWarpThreads;
  engine.arrived = false;
  if (lane == 0) block.warp_site = site;
  else if (site != block.warp_site) diverged(site, block.warp_site, current - lane);
  unsigned next = current + 1;
  if (lane == kWarpThreads - 1) {
    if (site < 0) {
      next -= kWarpThreads;
      block.round_parity ^= 1;
    } else if (current < kWarpThreads) {
      block.block_site = site;
    } else if (site != block.block_site) {
      diverged(site, block.block_site, 0);
    }
  }
  if (next == engine.threads && site == 0) {
    block.finished = true;
    return switch_fiber(&block.fibers[current], &launcher);
  }
  block.turn = next % engine.threads;
  engine.thread = thread_of(block.turn);
  switch_fiber(&block.fibers[current], &block.fibers[block.turn]);
}

// Two sets of slots, because a lane reaches its next shuffle before the later lanes have read this one.
unsigned long long shuffle(Site site, unsigned long long value, unsigned lane) {
  unsigned long long *slots = running->shuffled[running->round_parity];
  slots[engine.thread % kWarpThreads] = value;
  wait(site);
  return slots[lane];
}

void idle(unsigned long long amount, const char *cooperative_cause) {
  if ((engine.idleness += amount) < kMostIdleness) return;
  fail("deadlock: it spins for ever, %s",
       cooperative ? cooperative_cause : "and only in a cooperative launch may a block wait for another");
}

void give_way() {
  engine.arrived = false;
  if (cooperative && engine.blocks > 1) switch_fiber(&running->fibers[running->turn], &launcher);
}

void sleep_thread() {
  idle(kSleepIdleness, "and so does every block that has not finished; did one skip a grid barrier?");
  give_way();
}

// The last block to arrive at a grid barrier need not sleep, and would overtake the others. It gives way at its first
// look at the counter instead, so that blocks keep their order, and the two orders stay each other's reverse.
void poll() {
  idle(1, "and the other blocks get their turn only at __nanosleep");
  if (engine.arrived) give_way();
}

void run_thread() {
  kernel->run(arguments);
  wait(0);
}

// Shared memory lies in two pieces, around what the launch has not asked for.
Address lower_bytes() { return unasked.start - Address(kernel->shared_start); }
Address upper_bytes() { return Address(kernel->image_end) - unasked.end; }
char *upper_start() { return reinterpret_cast<char *>(unasked.end); }

void start_block(unsigned place, unsigned position) {
  Block &block = resident[place];
  block.index = descending ? engine.blocks - 1 - position : position;
  block.finished = false;
  block.turn = 0;
  block.fibers.resize(engine.threads);
  for (unsigned i = 0; i < engine.threads; ++i) {
    // Staggered, or the tops of all stacks would compete for the same few cache sets.
    char *stack = stacks + (place * engine.threads + i) * kSlotBytes + kGuardBytes;
    start_fiber(&block.fibers[i], stack, kStackBytes - i % 256 * 320, run_thread);
  }
}

void resume(Block &block) {
  running = &block;
  engine.block = block.index;
  engine.thread = thread_of(block.turn);
  switch_fiber(&launcher, &block.fibers[block.turn]);
}

void run_one_by_one() {
  for (unsigned position = 0; position < engine.blocks; ++position) {
    start_block(0, position);
    memset(kernel->shared_start, SIM_POISON, lower_bytes());
    memset(upper_start(), SIM_POISON, upper_bytes());
    resume(resident[0]);
  }
}

// Shared memory is swapped in and out, so a pointer into it has the same value in every block, as on a GPU.
void run_together() {
  for (unsigned place = 0; place < engine.blocks; ++place) {
    start_block(place, place);
    resident[place].shared.assign(lower_bytes() + upper_bytes() + 1, char(SIM_POISON));
  }
  for (unsigned place = 0, left = engine.blocks; left; place = (place + 1) % engine.blocks) {
    Block &block = resident[place];
    if (block.finished) continue;
    char *const lower = block.shared.data(), *const upper = lower + lower_bytes();
    memcpy(kernel->shared_start, lower, lower_bytes());
    memcpy(upper_start(), upper, upper_bytes());
    resume(block);
    memcpy(lower, kernel->shared_start, lower_bytes());
    memcpy(upper, upper_start(), upper_bytes());
    left -= block.finished;
  }
}

// One mapping for all blocks, so that one span covers every local variable.
bool make_room(unsigned blocks, unsigned threads) {
  if (blocks > resident.size()) resident.resize(blocks);
  const Address count = Address(blocks) * threads;
  if (count <= stack_count) return true;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *memory = mmap(nullptr, count * kSlotBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) return false;
  if (stacks) munmap(stacks, stack_count * kSlotBytes);
  stacks = static_cast<char *>(memory);
  stack_count = count;
  for (Address i = 0; i < count; ++i) mprotect(stacks + i * kSlotBytes, kGuardBytes, PROT_NONE);
  return true;
}

// Memory.

bool holds(Span span, Address address, Address size) {
  return address >= span.start && address < span.end && span.end - address >= size;
}

void note_touch(Span span) {
  for (const Touch &touch : touches)
    if (touch.start == span.start) return;
  touches.push_back({span.start, {reinterpret_cast<char *>(span.start), reinterpret_cast<char *>(span.end)}});
}

void admit(Span *span, Address address, Address size, Address alignment, bool write) {
  const char *access = write ? "write" : "read";
  if (!size) return;
  if (address % alignment) fail("misaligned %s of %lu bytes at %#lx", access, size, address);
  const Span local = {Address(stacks), Address(stacks) + stack_count * kSlotBytes};
  const Span lower = {Address(kernel->image_start), unasked.start}, upper = {unasked.end, Address(kernel->image_end)};
  for (const Span &own : {local, lower, upper})
    if (holds(own, address, size)) return void(*span = own);
  if (address < unasked.end && address + size > unasked.start)
    fail("out-of-bounds %s of %lu bytes, beyond the launch's dynamic shared memory", access, size);
  Span below = {};
  bool pinned = false;
  pthread_mutex_lock(&allocations_lock);
  if (auto found = allocations.upper_bound(address); found != allocations.begin()) {
    --found;
    below = {found->first, found->first + found->second.size, true};
    pinned = found->second.pinned;
  }
  pthread_mutex_unlock(&allocations_lock);
  if (holds(below, address, size)) {
    if (pinned) note_touch(below);
    *span = below;
    return;
  }
  if (below.start && address < below.end + kNearby)
    fail("out-of-bounds %s of %lu bytes at %#lx, which is byte %lu of an allocation of %lu", access, size, address,
         address - below.start, below.end - below.start);
  fail("out-of-bounds %s of %lu bytes at %#lx, which is neither live device memory nor pinned", access, size, address);
}

// Traps, for what the checks on loads and stores cannot see.

const int kTraps[] = {SIGSEGV, SIGBUS, SIGFPE};
struct sigaction host_actions[3];
stack_t host_signal_stack;
char signal_stack[1 << 16];

void remove_traps() {
  for (int i = 0; i < 3; ++i) sigaction(kTraps[i], &host_actions[i], nullptr);
}

void on_trap(int number) {
  // Another thread's crash happens again on return, and then reaches the host's own handler.
  if (!pthread_equal(pthread_self(), launching_thread)) return remove_traps();
  fail(number == SIGFPE ? "integer division by zero, or of the lowest integer by -1"
                        : "invalid memory access, or a stack overflow");
}

void install_traps() {
  launching_thread = pthread_self();
  stack_t stack = {};
  stack.ss_sp = signal_stack;
  stack.ss_size = sizeof signal_stack;
  sigaltstack(&stack, &host_signal_stack);
  struct sigaction action = {};
  action.sa_handler = on_trap;
  action.sa_flags = SA_ONSTACK | SA_NODEFER;
  for (int i = 0; i < 3; ++i) sigaction(kTraps[i], &action, &host_actions[i]);
}

}  // namespace

extern "C" void sim_add_allocation(Address start, Address size, bool pinned) {
  pthread_mutex_lock(&allocations_lock);
  allocations[start] = {size, pinned};
  pthread_mutex_unlock(&allocations_lock);
}

extern "C" void sim_remove_allocation(Address start) {
  pthread_mutex_lock(&allocations_lock);
  allocations.erase(start);
  pthread_mutex_unlock(&allocations_lock);
}

// How many bytes of live device memory begin at `address`.
extern "C" Address sim_room_at(Address address, bool pinned) {
  Address end = 0;
  pthread_mutex_lock(&allocations_lock);
  if (auto found = allocations.upper_bound(address); found != allocations.begin()) {
    --found;
    if (found->second.pinned == pinned) end = found->first + found->second.size;
  }
  pthread_mutex_unlock(&allocations_lock);
  return end > address ? end - address : 0;
}

// Returns what went wrong, or null. One launch runs at a time.
extern "C" const char *sim_launch(const Kernel *launched, void *const *values, Address dynamic_start, unsigned blocks,
                                  unsigned threads, unsigned dynamic_bytes, bool reversed, bool together) {
  touches.clear();
  if (!make_room(together ? blocks : 1, threads)) return "no memory for the threads' stacks";
  const Address end = Address(launched->image_end);
  unasked = dynamic_start ? Span{dynamic_start + dynamic_bytes, dynamic_start + SIM_SHARED_BYTES} : Span{end, end};
  kernel = launched;
  arguments = values;
  descending = reversed;
  cooperative = together;
  engine = {0, 0, blocks, threads, false, 0, wait, poll, sleep_thread, shuffle, admit, fail, {}};
  *kernel->engine = &engine;
  message[0] = 0;
  install_traps();
  if (!sigsetjmp(escape, 0)) cooperative ? run_together() : run_one_by_one();
  remove_traps();
  sigaltstack(&host_signal_stack, nullptr);
  return message[0] ? message : nullptr;
}

// Returns the earlier contents of the last launch's `index`th pinned allocation, or null after the last.
extern "C" const char *sim_touched(unsigned index, Address *start, Address *size) {
  if (index >= touches.size()) return nullptr;
  *start = touches[index].start;
  *size = touches[index].before.size();
  return touches[index].before.data();
}
