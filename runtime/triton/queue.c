// A queue in the backend, which is bounded and measured, and gathers requests that Triton's own batcher would not. Each
// instance has a thread that takes its share of what arrived during its last run.
#include <stdlib.h>
#include <string.h>

#include "backend.h"

#define MOST_TAKEN 256

struct waiting {
  struct waiting* next;
  struct arrival arrival;
};

void enqueue(const struct instance* instance, const struct arrival* arrivals, size_t count) {
  struct queue* queue = instance->queue;
  for (size_t i = 0; i < count; i++) {
    struct waiting* item = malloc(sizeof *item);
    buildsys_status status = item ? BUILDSYS_OK : fail_memory();
    pthread_mutex_lock(&queue->lock);
    if (queue->limit && queue->count >= queue->limit)
      status = fail(BUILDSYS_BUSY, "the request exceeds the queue size of %zu", queue->limit);
    if (!status) {
      *item = (struct waiting){.arrival = arrivals[i]};
      measure(instance->metrics, QUEUE_LENGTH, 1);
      *(queue->count++ ? &queue->last->next : &queue->first) = item;
      queue->last = item;
      pthread_cond_signal(&queue->changed);
    }
    pthread_mutex_unlock(&queue->lock);
    if (status) refuse_request(instance, arrivals[i], status), free(item);
  }
}

// Waits for requests. None means that the instance is closing, and that no request is left behind.
static size_t take(const struct instance* instance, struct arrival* arrivals) {
  struct queue* queue = instance->queue;
  size_t count = 0;
  pthread_mutex_lock(&queue->lock);
  while (!queue->count && !instance->is_closing) pthread_cond_wait(&queue->changed, &queue->lock);
  size_t share = (queue->count + queue->workers - 1) / queue->workers;
  size_t most = instance->most_rows > MOST_TAKEN ? MOST_TAKEN : instance->most_rows ? (size_t)instance->most_rows : 1;
  for (; count < share && count < most; queue->count--) {
    struct waiting* item = queue->first;
    arrivals[count++] = item->arrival;
    queue->first = item->next;
    free(item);
  }
  if (queue->count) pthread_cond_signal(&queue->changed);
  pthread_mutex_unlock(&queue->lock);
  measure(instance->metrics, QUEUE_LENGTH, -(double)count);
  return count;
}

static void* work(void* instance) {
  struct arrival arrivals[MOST_TAKEN];
  for (size_t count; (count = take(instance, arrivals));) run_requests(instance, arrivals, count);
  return NULL;
}

buildsys_status start_worker(struct instance* instance, struct queue* queue) {
  instance->queue = queue;
  pthread_mutex_lock(&queue->lock);
  int error = pthread_create(&instance->worker, NULL, work, instance);
  queue->workers += !error;
  pthread_mutex_unlock(&queue->lock);
  if (!error) return BUILDSYS_OK;
  instance->queue = NULL;
  return fail(BUILDSYS_UNAVAILABLE, "cannot start a thread: %s", strerror(error));
}

void stop_worker(struct instance* instance) {
  pthread_mutex_lock(&instance->queue->lock);
  instance->is_closing = true;
  pthread_cond_broadcast(&instance->queue->changed);
  pthread_mutex_unlock(&instance->queue->lock);
  pthread_join(instance->worker, NULL);
  pthread_mutex_lock(&instance->queue->lock);
  instance->queue->workers--;
  pthread_mutex_unlock(&instance->queue->lock);
}
