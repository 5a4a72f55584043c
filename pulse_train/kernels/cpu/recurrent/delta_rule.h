/* The gated delta rule in fp32 over a prefix tree: the steps that both passes take.
 * delta_rule.py prepares the arguments.
 *
 * A task is one value head of one tree. It goes over the tree depth first, in chunks of up to CHUNK
 * tokens. With S as the state before a chunk, and D[i][j] as the decay from token j to token i:
 *
 *   errors   W[i] = V[i] - since_start[i] K[i] S - sum over j < i of D[i][j] (K[i] . K[j]) U[j]
 *   updates  U[i] = beta[i] W[i]
 *   outputs  O[i] = since_start[i] Q[i] S + sum over j <= i of D[i][j] (Q[i] . K[j]) U[j]
 *   state    S'   = since_start[last] S + sum over j of D[last][j] outer(K[j], U[j])
 */

#include <omp.h>
#include <xmmintrin.h>

#include "../matmul.h"

/* CHUNK comes from the command line. */
#define EPSILON 1e-6f
/* The bits of the control register that make denormals zero. Decayed states are full of them. */
#define FLUSH_DENORMALS 0x8040

typedef struct {
    int64_t first, count;
    int64_t parent; /* the chunk before it, counted from its tree's first, or -1 */
    int64_t depth;  /* of its segment */
    int64_t is_leaf;
} Chunk;

typedef struct {
    const float *q, *k, *v; /* [tokens][heads][size], with `*_step` floats between tokens */
    const float *g, *beta;  /* [tokens][heads] */
    const Chunk *chunks;
    const int64_t *trees; /* [tree_count][2]: where each one's chunks start and end */
    float *scratch;       /* [threads][scratch_size] */
    int64_t q_step, k_step, v_step, tree_count, scratch_size;
    int64_t heads, group, key_size, value_size; /* the sizes are multiples of LANES */
    int64_t depths, threads;
    float scale;
} Job;

/* A chunk for one head. Its rows are padded to a multiple of LANES with tokens that do nothing. */
typedef struct {
    int64_t rows;
    float *q, *k, *k_columns, *scaled; /* [rows][key_size], or transposed */
    float *updates;                    /* [rows][value_size] */
    float q_factors[CHUNK], k_factors[CHUNK], beta[CHUNK], since_start[CHUNK];
    /* [rows][rows]. `kk` and `qk` are the dot products times `decays`, a lower triangle. */
    float decays[CHUNK * CHUNK] ALIGNED, kk[CHUNK * CHUNK] ALIGNED, qk[CHUNK * CHUNK] ALIGNED;
} Work;

INLINE float *take(float **scratch, int64_t count) { return (*scratch += count) - count; }

INLINE void take_buffers(Work *work, const Job *job, float **scratch) {
    float **buffers[] = {&work->q, &work->k, &work->k_columns, &work->scaled};
    for (int n = 0; n < 4; n++) *buffers[n] = take(scratch, CHUNK * job->key_size);
    work->updates = take(scratch, CHUNK * job->value_size);
}

INLINE float dot(const float *a, const float *b, int64_t size) {
    Floats sum = spread(0);
    for (int64_t d = 0; d < size; d += LANES) sum += AT(a + d) * AT(b + d);
    Ints lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
#pragma GCC unroll 4
    for (int half = LANES / 2; half; half /= 2) sum += __builtin_shuffle(sum, lanes ^ half);
    return sum[0];
}

INLINE void scale_row(float *to, const float *from, float factor, int64_t size) {
    for (int64_t d = 0; d < size; d += LANES) AT(to + d) = AT(from + d) * factor;
}

INLINE void scale_rows(float *to, const float *from, const float *factors, int64_t rows,
                       int64_t size) {
    for (int64_t i = 0; i < rows; i++) scale_row(to + i * size, from + i * size, factors[i], size);
}

INLINE void clear_rows(float *matrix, int64_t first, int64_t end, int64_t size) {
    memset(matrix + first * size, 0, (end - first) * size * sizeof(float));
}

/* Subtract from `row` the sum of `count` rows, each times its weight: a step of a substitution. */
INLINE void subtract_rows(float *row, const float *rows, const float *weights, int64_t weight_step,
                          int64_t count, int64_t size) {
    int64_t d = 0;
    for (; d + 4 * LANES <= size; d += 4 * LANES) {
        Floats sums[4] = {0};
        for (int64_t j = 0; j < count; j++)
#pragma GCC unroll 4
            for (int n = 0; n < 4; n++)
                sums[n] += weights[j * weight_step] * AT(rows + j * size + d + n * LANES);
#pragma GCC unroll 4
        for (int n = 0; n < 4; n++) AT(row + d + n * LANES) -= sums[n];
    }
    for (; d < size; d += LANES) {
        Floats sum = spread(0);
        for (int64_t j = 0; j < count; j++)
            sum += weights[j * weight_step] * AT(rows + j * size + d);
        AT(row + d) -= sum;
    }
}

/* Copy a chunk's queries or keys, scaled to `length`. `factors` gets each one's factor. */
static void read_normalized(float *to, float *factors, const float *from, int64_t step, Chunk chunk,
                            int64_t rows, int64_t size, float length) {
    from += chunk.first * step;
    for (int64_t i = 0; i < chunk.count; i++)
        factors[i] = length / sqrtf(dot(from + i * step, from + i * step, size) + EPSILON);
    for (int64_t i = 0; i < chunk.count; i++)
        scale_row(to + i * size, from + i * step, factors[i], size);
    clear_rows(to, chunk.count, rows, size);
}

/* Fill `scores` with the decayed dot products of `vectors` and the keys. */
static void score(float *scores, const float *vectors, const Work *work, int64_t size) {
    int64_t rows = work->rows;
    product(scores, vectors, size, 1, work->k_columns, rows, size, rows, 0);
    for (int64_t n = 0; n < rows * rows; n += LANES) AT(scores + n) *= AT(work->decays + n);
}

static void read_keys(Work *work, const Job *job, Chunk chunk, int64_t head) {
    int64_t size = job->key_size, rows = work->rows = (chunk.count + LANES - 1) / LANES * LANES;
    const float *keys = job->k + head / job->group * size;
    read_normalized(work->k, work->k_factors, keys, job->k_step, chunk, rows, size, 1);
    transpose(work->k_columns, work->k, rows, size);

    float g[CHUNK], total = 0;
    for (int64_t i = 0, at = chunk.first * job->heads + head; i < rows; i++, at += job->heads) {
        g[i] = i < chunk.count ? job->g[at] * LOG2_E : 0;
        work->beta[i] = i < chunk.count ? job->beta[at] : 0;
        work->since_start[i] = total += g[i];
    }
    for (int32_t j = 0; j < rows; j += LANES) {
        AT(work->since_start + j) = power_of_two(AT(work->since_start + j));
        Ints columns;
        for (int lane = 0; lane < LANES; lane++) columns[lane] = j + lane;
        /* Sum each span on its own. A difference of running sums would cancel in a fast decay. */
        Floats spans = spread(0);
        for (int32_t i = 0; i < rows; i++) {
            spans += where(columns < i, spread(g[i]), spread(0));
            AT(work->decays + i * rows + j) = where(columns <= i, power_of_two(spans), spread(0));
        }
    }
    score(work->kk, work->k, work, size);
}

static void read_queries(Work *work, const Job *job, Chunk chunk, int64_t head) {
    int64_t size = job->key_size;
    read_normalized(work->q, work->q_factors, job->q + head / job->group * size, job->q_step, chunk,
                    work->rows, size, job->scale);
    score(work->qk, work->q, work, size);
}

/* Compute the updates and the `errors` [rows][value_size]. At a root, `state` is NULL. */
static void solve(Work *work, const Job *job, Chunk chunk, int64_t head, const float *state,
                  float *errors) {
    int64_t keys = job->key_size, size = job->value_size;
    if (state) product(errors, work->k, keys, 1, state, chunk.count, keys, size, 0);
    else clear_rows(errors, 0, chunk.count, size);
    for (int64_t i = 0; i < chunk.count; i++) {
        const float *value = job->v + (chunk.first + i) * job->v_step + head * size;
        float *error = errors + i * size;
        for (int64_t d = 0; d < size; d += LANES)
            AT(error + d) = AT(value + d) - work->since_start[i] * AT(error + d);
        subtract_rows(error, work->updates, work->kk + i * work->rows, 1, i, size);
        scale_row(work->updates + i * size, error, work->beta[i], size);
    }
}

/* Write the state after the chunk to `after`, which may be `state` itself. */
static void advance(Work *work, const Job *job, Chunk chunk, const float *state, float *after) {
    int64_t last = chunk.count - 1, size = job->key_size;
    if (state && state != after) memcpy(after, state, size * job->value_size * sizeof(float));
    scale_rows(work->scaled, work->k, work->decays + last * work->rows, chunk.count, size);
    product(after, work->scaled, 1, size, work->updates, size, chunk.count, job->value_size,
            state ? work->since_start[last] : 0);
}
