// Errors on their way between the runtime and the server.
#include "backend.h"

buildsys_status from_triton(triton_error* error) {
  if (!error) return BUILDSYS_OK;
  buildsys_status status = fail(BUILDSYS_INVALID_ARGUMENT, "%s", TRITONSERVER_ErrorMessage(error));
  TRITONSERVER_ErrorDelete(error);
  return status;
}

// Over HTTP these become 400, 503 and 500.
triton_error* to_triton(buildsys_status status) {
  if (!status) return NULL;
  int code = status == BUILDSYS_INVALID_INPUT || status == BUILDSYS_INVALID_ARGUMENT ? TRITON_ERROR_INVALID_ARGUMENT
             : status == BUILDSYS_OUT_OF_MEMORY || status == BUILDSYS_BUSY           ? TRITON_ERROR_UNAVAILABLE
                                                                                     : TRITON_ERROR_INTERNAL;
  return TRITONSERVER_ErrorNew(code, buildsys_error_message());
}

void log_failure(triton_error* error) {
  if (from_triton(error))
    from_triton(TRITONSERVER_LogMessage(TRITON_LOG_ERROR, __FILE__, __LINE__, buildsys_error_message()));
}
