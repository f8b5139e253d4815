/* The order of scores in a selection. */
#pragma once

#include <string.h>

#include "rules/base.h"

/* A higher rank is a better score. -0 and +0 share a rank, and every NaN has rank 0, below -inf. Among equal
 * ranks the lower id wins. */
FV_RULE uint32_t fv_score_rank(float score) {
    if (score != score) return 0;
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? 0u - bits : bits | 0x80000000u;
}
