// Gathers the requests of a model that Triton hands over one by one. Each instance has a thread that takes whatever
// arrived during its last run.
#include <stdlib.h>
#include <string.h>

#include "backend.h"

#define MOST_TAKEN 256

struct waiting {
  struct waiting* next;
  triton_request* request;
};

void enqueue(const struct instance* instance, triton_request** requests, size_t count) {
  struct queue* queue = instance->queue;
  for (size_t i = 0; i < count; i++) {
    struct waiting* item = malloc(sizeof *item);
    buildsys_status status = item ? BUILDSYS_OK : fail_memory();
    pthread_mutex_lock(&queue->lock);
    if (queue->limit && queue->count >= queue->limit)  // This status tells the client to try again.
      status = fail(BUILDSYS_OUT_OF_MEMORY, "the request exceeds the queue size of %zu", queue->limit);
    if (!status) {
      *item = (struct waiting){.request = requests[i]};
      *(queue->count++ ? &queue->last->next : &queue->first) = item;
      queue->last = item;
      pthread_cond_signal(&queue->changed);
    }
    pthread_mutex_unlock(&queue->lock);
    if (status) refuse_request(instance, requests[i], status), free(item);
  }
}

// Waits for requests. None means that the instance is closing, and that no request is left behind.
static size_t take(const struct instance* instance, triton_request** requests) {
  struct queue* queue = instance->queue;
  size_t count = 0;
  pthread_mutex_lock(&queue->lock);
  while (!queue->count && !instance->is_closing) pthread_cond_wait(&queue->changed, &queue->lock);
  for (; queue->count && count < MOST_TAKEN; queue->count--) {
    struct waiting* item = queue->first;
    requests[count++] = item->request;
    queue->first = item->next;
    free(item);
  }
  pthread_mutex_unlock(&queue->lock);
  return count;
}

static void* work(void* instance) {
  triton_request* requests[MOST_TAKEN];
  for (size_t count; (count = take(instance, requests));) run_requests(instance, requests, count);
  return NULL;
}

buildsys_status start_worker(struct instance* instance, struct queue* queue) {
  instance->queue = queue;
  int error = pthread_create(&instance->worker, NULL, work, instance);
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
}
