/* A team is WARPS consecutive warps that work on one row. All of its threads make the same calls. */
#pragma once

#include "gpu/ptx/append.cuh"
#include "gpu/ptx/sync.cuh"

#define FV_ALL_LANES 0xffffffffu

template <int WARPS>
struct fv_team {
    int thread;      /* 0 to 32 * WARPS - 1 */
    void *scratch;   /* shared memory, on a 16-byte boundary */
    int barrier;     /* a named barrier of its own, if WARPS > 1 */
    uint32_t *words; /* 2 * WARPS of shared memory, if WARPS > 1 */
    int turn;        /* which half of them is next; with two halves an exchange needs only one barrier */
};

template <int WARPS>
FV_DEVICE void fv_team_sync(const fv_team<WARPS> &team) {
    if constexpr (WARPS == 1)
        __syncwarp();
    else
        fv_barrier_sync(team.barrier, 32 * WARPS);
}

/* Each warp gives one value. Returns where they all are. */
template <int WARPS>
FV_DEVICE const uint32_t *fv_team_post(fv_team<WARPS> &team, uint32_t value) {
    uint32_t *words = team.words + team.turn;
    team.turn ^= WARPS;
    if (team.thread % 32 == 0) words[team.thread / 32] = value;
    fv_team_sync(team);
    return words;
}

/* Lane w gets the value of warp w, and the other lanes get 0. */
template <int WARPS>
FV_DEVICE uint32_t fv_team_exchange(fv_team<WARPS> &team, uint32_t value) {
    const uint32_t *words = fv_team_post(team, value);
    return team.thread % 32 < WARPS ? words[team.thread % 32] : 0;
}

template <int WARPS>
FV_DEVICE uint32_t fv_team_max(fv_team<WARPS> &team, uint32_t value) {
    value = __reduce_max_sync(FV_ALL_LANES, value);
    if constexpr (WARPS > 1) value = __reduce_max_sync(FV_ALL_LANES, fv_team_exchange(team, value));
    return value;
}

typedef struct {
    uint32_t before, total;
} fv_sums;

/* The sums of a value over the lanes below this one, and over the warp. */
FV_DEVICE fv_sums fv_warp_sums(uint32_t value) {
    uint32_t sum = value;
#pragma unroll
    for (unsigned distance = 1; distance < 32; distance *= 2) sum = fv_add_lane_below(sum, distance);
    return {sum - value, __shfl_sync(FV_ALL_LANES, sum, 31)};
}

/* Each warp gives one value: its sums over the warps below this one, and over the team. */
template <int WARPS>
FV_DEVICE fv_sums fv_team_sums(fv_team<WARPS> &team, uint32_t value) {
    if constexpr (WARPS == 1) return {0, value};
    if constexpr (WARPS == 2) {
        const uint32_t *words = fv_team_post(team, value);
        return {team.thread < 32 ? 0 : words[0], words[0] + words[1]};
    }
    uint32_t theirs = fv_team_exchange(team, value);
    return {__reduce_add_sync(FV_ALL_LANES, team.thread % 32 < team.thread / 32 ? theirs : 0),
            __reduce_add_sync(FV_ALL_LANES, theirs)};
}
