// Each thread has a share of consecutive tasks, so that it streams through consecutive memory. It
// takes them from the front, and then takes from the back of the others' shares. The caller waits
// for tasks, never for threads: a helper that is asleep or descheduled just loses its share.
#define _POSIX_C_SOURCE 200809L
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "scalar.h"

enum {
  MAX_THREADS = 256,
  SPIN_NANOSECONDS = 100000,    // bridges the gaps between ops
  AWAKE_NANOSECONDS = 3000000,  // and those between steps, since an idle core is slow to wake
  MIN_SHARED_COST = 50000,
};

#define OWN_LINE _Alignas(CACHE_LINE)

typedef struct {
  OWN_LINE _Atomic uint64_t share;  // the unclaimed tasks: end << 32 | first
  Pool *pool;
  pthread_t handle;
  pthread_cond_t wake;
  OWN_LINE atomic_bool is_asleep;
} Thread;

struct Pool {
  Thread threads[MAX_THREADS];  // the first is the caller
  // Read only while holding one of the job's tasks, which keeps the caller from replacing them.
  OWN_LINE Task *task;
  const void *job;
  OWN_LINE _Atomic int64_t unfinished;
  OWN_LINE atomic_int active;
  atomic_bool is_closing;
  pthread_mutex_t mutex;
  int started;
  void *scratch;
  size_t scratch_bytes;
};

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// Spins, then offers its core to others, then sleeps. The sleeper sets its flag before it looks again,
// and wake() reads the flag after the change, so one of the two always sees the other.
static void wait_until(Thread *self, bool (*is_ready)(Thread *)) {
  if (is_ready(self)) return;
  const int64_t start = nanoseconds();
  for (int64_t waited = 0; waited < AWAKE_NANOSECONDS; waited = nanoseconds() - start) {
    if (waited > SPIN_NANOSECONDS) sched_yield();
    for (int spin = 0; spin < 32; spin++, relax())
      if (is_ready(self)) return;
  }
  pthread_mutex_lock(&self->pool->mutex);
  for (self->is_asleep = true; !is_ready(self); self->is_asleep = true) {
    pthread_cond_wait(&self->wake, &self->pool->mutex);
  }
  self->is_asleep = false;
  pthread_mutex_unlock(&self->pool->mutex);
}

// Clears the flag, so that a thread which is slow to get a core costs one system call, not one an op.
static void wake(Thread *thread) {
  if (!thread->is_asleep || !atomic_exchange(&thread->is_asleep, false)) return;
  pthread_mutex_lock(&thread->pool->mutex);
  pthread_mutex_unlock(&thread->pool->mutex);
  pthread_cond_signal(&thread->wake);
}

static bool is_empty(uint64_t share) { return (uint32_t)share == share >> 32; }

static bool claim(Thread *owner, bool from_front, int64_t *index) {
  uint64_t share = owner->share;
  while (!is_empty(share)) {
    *index = from_front ? (uint32_t)share : (share >> 32) - 1;
    uint64_t rest = from_front ? share + 1 : share - (UINT64_C(1) << 32);
    if (atomic_compare_exchange_weak(&owner->share, &share, rest)) return true;
  }
  return false;
}

// Returns whether this thread finished the job.
static bool work(Pool *pool, int self) {
  int64_t done = 0, index;
  int active = pool->active;
  for (int offset = 0; offset < active && self < active; offset++) {
    Thread *owner = &pool->threads[(self + offset) % active];
    for (; claim(owner, offset == 0, &index); done++) pool->task(pool->job, index, self);
  }
  return done && atomic_fetch_sub(&pool->unfinished, done) == done;
}

static bool is_needed(Thread *self) { return !is_empty(self->share) || self->pool->is_closing; }
static bool is_finished(Thread *self) { return self->pool->unfinished == 0; }

static void *help(void *argument) {
  Thread *self = argument;
  Pool *pool = self->pool;
  for (;;) {
    wait_until(self, is_needed);
    if (pool->is_closing) return NULL;
    if (work(pool, self - pool->threads)) wake(&pool->threads[0]);
  }
}

void pool_run(Pool *pool, Task *task, const void *job, int64_t count, int64_t cost) {
  int threads = min(pool->active, count);
  if (threads <= 1 || cost < MIN_SHARED_COST) {
    for (int64_t index = 0; index < count; index++) task(job, index, 0);
    return;
  }
  pool->task = task;
  pool->job = job;
  pool->unfinished = count;
  for (int i = threads - 1; i >= 0; i--)
    pool->threads[i].share = divide_up(count * (i + 1), threads) << 32 | divide_up(count * i, threads);
  for (int i = 1; i < threads; i++) wake(&pool->threads[i]);
  work(pool, 0);
  wait_until(&pool->threads[0], is_finished);
}

void pool_set_threads(Pool *pool, int count) {
  while (pool->started < min(count, MAX_THREADS)) {
    Thread *thread = &pool->threads[pool->started];
    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread->handle, NULL, help, thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) break;
    pool->started++;
  }
  pool->active = min(count, pool->started);
}

int pool_threads(const Pool *pool) { return pool->active; }
int pool_capacity(const Pool *pool) { return pool->started; }

void *pool_scratch(Pool *pool, size_t bytes) {
  if (bytes >= pool->scratch_bytes) {
    free(pool->scratch);
    bytes = round_up(bytes + 1, CACHE_LINE);
    pool->scratch = aligned_alloc(CACHE_LINE, bytes);
    pool->scratch_bytes = pool->scratch ? bytes : 0;
  }
  return pool->scratch;
}

Pool *pool_create(void) {
  Pool *pool = aligned_alloc(CACHE_LINE, sizeof *pool);
  if (!pool) return NULL;
  memset(pool, 0, sizeof *pool);
  pthread_mutex_init(&pool->mutex, NULL);
  for (int i = 0; i < MAX_THREADS; i++) {
    pool->threads[i].pool = pool;
    pthread_cond_init(&pool->threads[i].wake, NULL);
  }
  pool->active = pool->started = 1;
  return pool;
}

void pool_destroy(Pool *pool) {
  pool->is_closing = true;
  for (int i = 1; i < pool->started; i++) {
    wake(&pool->threads[i]);
    pthread_join(pool->threads[i].handle, NULL);
  }
  for (int i = 0; i < MAX_THREADS; i++) pthread_cond_destroy(&pool->threads[i].wake);
  pthread_mutex_destroy(&pool->mutex);
  free(pool->scratch);
  free(pool);
}
