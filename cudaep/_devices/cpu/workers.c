/* Threads that help with a large stage. The caller works through the parts itself and helpers take what they can,
 * so a helper that the system does not run costs nothing. A team that waits for all its members, as OpenMP's does,
 * stalls for a time slice on a busy machine. */

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

typedef void Task(const void *arguments, int part, int parts);

enum { PARTS_PER_THREAD = 4, SPIN_NANOSECONDS = 200000, QUICK_SPINS = 10000 };

static int wanted = 1, started;
static atomic_flag in_use = ATOMIC_FLAG_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static atomic_int sleepers, unfinished;

/* The parts that nobody has taken: the first in the high half, and the end in the low half. */
static atomic_uint untaken;
static Task *task;
static const void *arguments;

static bool has_parts(unsigned range) { return range >> 16 < (range & 0xffff); }

/* The caller takes from the front and helpers from the back, so each tends to get the data that it had last time. */
static void work(bool from_front) {
  for (unsigned range = untaken; has_parts(range); range = untaken) {
    if (!atomic_compare_exchange_weak(&untaken, &range, from_front ? range + 0x10000 : range - 1)) continue;
    task(arguments, from_front ? range >> 16 : (range & 0xffff) - 1, wanted * PARTS_PER_THREAD);
    unfinished--;
  }
}

static long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* A model's next stage often comes sooner than a system call would return. */
static bool is_posted_soon(void) {
  for (int spins = 0; spins < QUICK_SPINS; spins++)
    if (has_parts(untaken)) return true;
  return false;
}

static void *help(void *unused) {
  for (;;) {
    work(false);
    const long long end = now() + SPIN_NANOSECONDS;
    while (!is_posted_soon() && now() < end) sched_yield(); /* The caller may be waiting for this core. */
    if (has_parts(untaken)) continue;
    pthread_mutex_lock(&lock);
    sleepers++;
    if (!has_parts(untaken)) pthread_cond_wait(&posted, &lock);
    sleepers--;
    pthread_mutex_unlock(&lock);
  }
  return unused;
}

static void start_helpers(void) {
  sigset_t all, before;
  sigfillset(&all); /* Signals are for the program's own threads. */
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; started < wanted - 1; started++)
    if (pthread_create(&thread, NULL, help, NULL) == 0) pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* A child process has none of the threads, and perhaps a lock that one of them held. */
static void forget_helpers(void) {
  started = sleepers = unfinished = untaken = 0;
  atomic_flag_clear(&in_use);
  pthread_mutex_init(&lock, NULL);
  pthread_cond_init(&posted, NULL);
}

void cudaep_set_up(int threads) {
  static atomic_flag is_registered = ATOMIC_FLAG_INIT; /* Two threads may come here at once. */
  wanted = threads;
  if (!atomic_flag_test_and_set(&is_registered)) pthread_atfork(NULL, NULL, forget_helpers);
}

void cudaep_share(Task *given, const void *given_arguments) {
  if (wanted == 1 || atomic_flag_test_and_set(&in_use)) {
    given(given_arguments, 0, 1);
    return;
  }
  if (started < wanted - 1) start_helpers();
  task = given, arguments = given_arguments;
  unfinished = wanted * PARTS_PER_THREAD;
  untaken = wanted * PARTS_PER_THREAD;
  if (sleepers) {
    pthread_mutex_lock(&lock);
    pthread_cond_broadcast(&posted);
    pthread_mutex_unlock(&lock);
  }
  work(true);
  for (unsigned spins = 0; unfinished; spins++)
    if (spins > 100000) sched_yield();
  atomic_flag_clear(&in_use);
}
