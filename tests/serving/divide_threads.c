// Prints the threads that the backend gives an instance on 48 cores, for the configuration in its argument.
#include "instances.c"

int usable_threads(void) { return 48; }

int main(int count, char** arguments) {
  const char* config = arguments[count - 1];
  printf("%" PRId64, threads_of_an_instance((struct json){config, config + strlen(config)}));
}
