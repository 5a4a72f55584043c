/* The backward pass of the gated delta rule. delta_rule.h has the formulas.
 *
 * A task first runs its tree forward again and keeps each chunk's state. That is about as fast as
 * reading them from memory, and the forward pass has nothing to save.
 */

#include "delta_rule.h"

typedef struct {
    const float *output;         /* [tokens][heads][value_size] */
    float *q, *k, *v, *g, *beta; /* also q and k have a head for each value head here */
} Gradients;

/* A chunk's gradients. They are shaped like what they belong to in `Work`. */
typedef struct {
    float *outputs, *errors, *q, *k;
    float *spare;   /* with room for `k` or `kk` */
    float *columns; /* with room for a state or `errors`, transposed */
    float kk[CHUNK * CHUNK] ALIGNED, qk[CHUNK * CHUNK] ALIGNED;
    /* Those of the logarithms of `since_start` and of `decays`. */
    float since_start[CHUNK], decays[CHUNK * CHUNK] ALIGNED;
} Slopes;

/* From the outputs and the next state back to the errors, and so to v and beta. */
static void through_updates(Slopes *of, Work *work, const Job *job, Chunk chunk, int64_t head,
                            const float *errors, const float *of_state, const Gradients *all) {
    int64_t keys = job->key_size, values = job->value_size, rows = work->rows, count = chunk.count;
    for (int64_t i = 0, at = chunk.first * job->heads + head; i < count; i++, at += job->heads)
        scale_row(of->outputs + i * values, all->output + at * values, 1, values);
    clear_rows(of->outputs, count, rows, values);
    product(of->errors, work->qk, 1, rows, of->outputs, rows, count, values, 0);
    if (!chunk.is_leaf) {
        scale_rows(work->scaled, work->k, work->decays + (count - 1) * rows, rows, keys);
        product(of->errors, work->scaled, keys, 1, of_state, count, keys, values, 1);
    }
    for (int64_t i = count - 1; i >= 0; i--) {
        int64_t at = (chunk.first + i) * job->heads + head;
        float *row = of->errors + i * values;
        subtract_rows(row, row + values, work->kk + (i + 1) * rows + i, rows, count - 1 - i,
                      values);
        all->beta[at] = dot(row, errors + i * values, values);
        scale_row(row, row, work->beta[i], values);
        scale_row(all->v + at * values, row, 1, values);
    }
}

/* To q, k and the decays, by way of the dot products within the chunk. */
static void through_scores(Slopes *of, const Work *work, const Job *job, int64_t count) {
    int64_t keys = job->key_size, values = job->value_size, rows = work->rows;
    transpose(of->columns, work->updates, rows, values);
    product(of->qk, of->outputs, values, 1, of->columns, rows, values, rows, 0);
    product(of->kk, of->errors, values, 1, of->columns, rows, values, rows, 0);
    for (int64_t i = 0; i < rows; i++) of->kk[i * rows + i] = 0;
    for (int64_t n = 0; n < rows * rows; n += LANES) {
        AT(of->decays + n) = AT(of->qk + n) * AT(work->qk + n) - AT(of->kk + n) * AT(work->kk + n);
        AT(of->qk + n) *= AT(work->decays + n);
        AT(of->kk + n) *= -AT(work->decays + n);
    }
    /* A key is on both sides of `kk`. */
    transpose(of->spare, of->kk, rows, rows);
    for (int64_t n = 0; n < rows * rows; n += LANES) AT(of->kk + n) += AT(of->spare + n);
    product(of->q, of->qk, rows, 1, work->k, count, count, keys, 0);
    product(of->k, of->qk, 1, rows, work->q, count, count, keys, 0);
    product(of->k, of->kk, rows, 1, work->k, count, count, keys, 1);
    memset(of->since_start, 0, sizeof of->since_start);
}

/* The rows of `vectors`, each times `sign` and its decay, met a state to give rows whose gradient
 * is `left`. With that state transposed in `of->columns`, add to the gradients of both factors. */
static void through_state(float *of_vectors, float *of_decays, const float *vectors,
                          const float *decays, float sign, const float *left, Slopes *of,
                          const Job *job, int64_t count) {
    int64_t keys = job->key_size;
    product(of->spare, left, job->value_size, 1, of->columns, count, job->value_size, keys, 0);
    for (int64_t i = 0; i < count; i++) {
        float factor = sign * decays[i], *row = of->spare + i * keys;
        of_decays[i] += factor * dot(row, vectors + i * keys, keys);
        for (int64_t d = 0; d < keys; d += LANES)
            AT(of_vectors + i * keys + d) += factor * AT(row + d);
    }
}

/* Undo `read_normalized` for one row. */
static void write_unnormalized(float *to, const float *slope, const float *vector, float factor,
                               float length, int64_t size) {
    float along = dot(slope, vector, size) / (length * length);
    for (int64_t d = 0; d < size; d += LANES)
        AT(to + d) = (AT(slope + d) - along * AT(vector + d)) * factor;
}

static void write_gradients(const Gradients *all, const Slopes *of, const Work *work,
                            const Job *job, Chunk chunk, int64_t head) {
    int64_t keys = job->key_size;
    /* g[i] is part of each decay that starts before token i and ends at it or later. */
    float by_start[CHUNK] = {0}, since_start = 0;
    for (int64_t i = chunk.count - 1; i >= 0; i--) {
        int64_t at = (chunk.first + i) * job->heads + head, row = i * keys;
        float total = since_start += of->since_start[i];
#pragma omp simd reduction(+ : total)
        for (int64_t j = 0; j < i; j++) total += by_start[j] += of->decays[i * work->rows + j];
        all->g[at] = total;
        write_unnormalized(all->q + at * keys, of->q + row, work->q + row, work->q_factors[i],
                           job->scale, keys);
        write_unnormalized(all->k + at * keys, of->k + row, work->k + row, work->k_factors[i], 1,
                           keys);
    }
}

/* `of_state` comes as the gradient of the state after the chunk, and leaves as that of `state`. */
static void backward_chunk(Slopes *of, Work *work, const Job *job, Chunk chunk, int64_t head,
                           const float *state, const float *errors, float *of_state,
                           const Gradients *all) {
    int64_t keys = job->key_size, values = job->value_size, count = chunk.count, last = count - 1;
    read_keys(work, job, chunk, head);
    read_queries(work, job, chunk, head);
    scale_rows(work->updates, errors, work->beta, count, values);
    clear_rows(work->updates, count, work->rows, values);
    through_updates(of, work, job, chunk, head, errors, of_state, all);
    through_scores(of, work, job, count);
    if (!chunk.is_leaf) {
        transpose(of->columns, of_state, keys, values);
        through_state(of->k, of->decays + last * work->rows, work->k,
                      work->decays + last * work->rows, 1, work->updates, of, job, count);
    }
    if (state) {
        const float *decays = work->since_start;
        float kept = chunk.is_leaf ? 0 : decays[last];
        if (kept != 0) of->since_start[last] = kept * dot(state, of_state, keys * values);
        transpose(of->columns, state, keys, values);
        through_state(of->q, of->since_start, work->q, decays, 1, of->outputs, of, job, count);
        through_state(of->k, of->since_start, work->k, decays, -1, of->errors, of, job, count);
        scale_rows(work->scaled, work->q, decays, count, keys);
        product(of_state, work->scaled, 1, keys, of->outputs, keys, count, values, kept);
        for (int64_t i = 0; i < count; i++)
            scale_row(work->scaled + i * keys, work->k + i * keys, -decays[i], keys);
        product(of_state, work->scaled, 1, keys, of->errors, keys, count, values, 1);
    }
    write_gradients(all, of, work, job, chunk, head);
}

static void backward_tree(const Job *job, const Chunk *chunks, int64_t count, int64_t head,
                          const Gradients *all) {
    int64_t keys = job->key_size, values = job->value_size, area = keys * values;
    float *scratch = job->scratch + omp_get_thread_num() * job->scratch_size;
    Work work;
    Slopes of;
    take_buffers(&work, job, &scratch);
    of.outputs = take(&scratch, CHUNK * values), of.errors = take(&scratch, CHUNK * values);
    of.q = take(&scratch, CHUNK * keys), of.k = take(&scratch, CHUNK * keys);
    of.spare = take(&scratch, CHUNK * (keys + CHUNK));
    of.columns = take(&scratch, area + CHUNK * values);
    float *of_states = take(&scratch, job->depths * area);
    float *errors = take(&scratch, count * CHUNK * values), *states = scratch;

    for (int64_t n = 0; n < count; n++) {
        Chunk chunk = chunks[n];
        const float *state = chunk.parent < 0 ? NULL : states + chunk.parent * area;
        read_keys(&work, job, chunk, head);
        solve(&work, job, chunk, head, state, errors + n * CHUNK * values);
        if (!chunk.is_leaf) advance(&work, job, chunk, state, states + n * area);
    }
    /* In this order a segment comes after its children. They sum their gradients at its depth. */
    char summing[job->depths];
    memset(summing, 0, job->depths);
    for (int64_t n = count - 1; n >= 0; n--) {
        Chunk chunk = chunks[n];
        const float *state = chunk.parent < 0 ? NULL : states + chunk.parent * area;
        float *of_state = of_states + chunk.depth * area;
        backward_chunk(&of, &work, job, chunk, head, state, errors + n * CHUNK * values, of_state,
                       all);
        if (!state || chunks[chunk.parent].depth == chunk.depth) continue;
        float *of_parent = of_state - area;
        if (!summing[chunk.depth - 1]) clear_rows(of_parent, 0, keys, values);
        for (int64_t d = 0; d < area; d += LANES) AT(of_parent + d) += AT(of_state + d);
        summing[chunk.depth - 1] = 1, summing[chunk.depth] = 0;
    }
}

void delta_rule_backward(const Job *job, const float *of_output, float *of_q, float *of_k,
                         float *of_v, float *of_g, float *of_beta) {
    Gradients all = {of_output, of_q, of_k, of_v, of_g, of_beta};
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(job->threads)
    for (int64_t tree = 0; tree < job->tree_count; tree++)
        for (int64_t head = 0; head < job->heads; head++) {
            int64_t first = job->trees[2 * tree], end = job->trees[2 * tree + 1];
            unsigned control = _mm_getcsr();
            _mm_setcsr(control | FLUSH_DENORMALS);
            backward_tree(job, job->chunks + first, end - first, head, &all);
            _mm_setcsr(control);
        }
}
