#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[512];

const char *fv_last_error(void) { return message; }

fv_status fv_fail(fv_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(message, sizeof message, format, values);
    va_end(values);
    return status;
}

fv_status fv_in_context(fv_status status, const char *context) {
    if (status == FV_OK) return status;
    char cause[sizeof message];
    memcpy(cause, message, sizeof cause);
    return fv_fail(status, "%s: %s", context, cause);
}
