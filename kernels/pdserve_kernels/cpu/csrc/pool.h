// Runs numbered tasks on the calling thread and on helpers. One caller at a time.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct Pool Pool;

// `thread` is below pool_capacity(), and no two running tasks share one.
typedef void Task(const void *job, int64_t index, int thread);

Pool *pool_create(void);
void pool_destroy(Pool *pool);

// Counts the caller. If the system refuses a thread, the pool makes do with fewer.
void pool_set_threads(Pool *pool, int count);
int pool_threads(const Pool *pool);

// The most threads that there have ever been. One that is no longer wanted may still take a last task.
int pool_capacity(const Pool *pool);

// Returns when all `count` tasks have run. `cost` estimates their total in multiply-adds: a cheap
// job is not worth sharing.
void pool_run(Pool *pool, Task *task, const void *job, int64_t count, int64_t cost);

// Memory aligned to a cache line and valid until the next call, or null.
void *pool_scratch(Pool *pool, size_t bytes);
