/* Index scores on the CPU. The plain and the fused operator both take theirs from here, so they agree bit for
 * bit. */
#pragma once

#include "cpu/select.h"

fv_score_producer fv_index_score_producer(const fv_indexer_inputs *in);
