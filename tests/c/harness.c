#include "harness.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GUARD_BYTES = 4096, GUARD = 0xa5 };

void fail_at(const char *file, int line, const char *format, ...) {
    char message[1024];
    va_list values;
    va_start(values, format);
    (void)vsnprintf(message, sizeof message, format, values);
    va_end(values);
    (void)fprintf(stderr, "%s:%d: %s\n", file, line, message);
    exit(EXIT_FAILURE);
}

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static size_t usable_bytes(size_t bytes) { return ((bytes + GUARD_BYTES) / page_bytes() + 1) * page_bytes(); }

buffer new_buffer(size_t bytes, unsigned char fill) {
    size_t usable = usable_bytes(bytes);
    unsigned char *start =
        mmap(NULL, usable + page_bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(start != MAP_FAILED && mprotect(start + usable, page_bytes(), PROT_NONE) == 0, "out of memory");
    buffer b = {start + usable - bytes, bytes};
    memset(b.data - GUARD_BYTES, GUARD, GUARD_BYTES);
    memset(b.data, fill, bytes);
    return b;
}

void free_buffer(buffer b) {
    for (int i = 1; i <= GUARD_BYTES; i++) EXPECT(b.data[-i] == GUARD, "a write %d bytes before a buffer", i);
    munmap(b.data + b.bytes - usable_bytes(b.bytes), usable_bytes(b.bytes) + page_bytes());
}

size_t workspace_of(const call *c) {
    fv_plan plan;
    EXPECT(plan_call(c->op, &c->args, &plan) == FV_OK, "%s", fv_last_error());
    EXPECT(strcmp(plan.backend, "cpu") == 0, "the back end is %s", plan.backend);
    return plan.workspace_bytes;
}

void fill_outputs(const call *c, unsigned char fill) {
    for (const argument *a = c->tensors; a < c->tensors + c->tensor_count; a++)
        if (a->output) memset(a->memory.data, fill, a->memory.bytes);
}

/* FNV-1a */
uint64_t hash_outputs(const call *c) {
    uint64_t hash = 0xcbf29ce484222325u;
    for (const argument *a = c->tensors; a < c->tensors + c->tensor_count; a++)
        for (size_t i = 0; a->output && i < a->memory.bytes; i++)
            hash = (hash ^ a->memory.data[i]) * 0x100000001b3u;
    return hash;
}

void expect_refusal(const call *c, void *work, size_t bytes, fv_status status, const char *words) {
    const char *name = operator_names[c->op];
    uint64_t before = hash_outputs(c);
    fv_status got = run_call(c->op, &c->args, work, bytes);
    EXPECT(got == status, "%s gave status %d, not %d with \"%s\"", name, got, status, words);
    const char *message = fv_last_error();
    EXPECT(strncmp(message, name, strlen(name)) == 0 && strstr(message + strlen(name), words),
           "%s said \"%s\", not \"%s\"", name, message, words);
    EXPECT(hash_outputs(c) == before, "%s wrote to an output before it said \"%s\"", name, message);
}
