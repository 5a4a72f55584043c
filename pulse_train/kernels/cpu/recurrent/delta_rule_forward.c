/* The forward pass of the gated delta rule. delta_rule.h has the formulas. */

#include "delta_rule.h"

static void forward_tree(const Job *job, const Chunk *chunks, int64_t count, int64_t head,
                         float *output) {
    int64_t keys = job->key_size, values = job->value_size, area = keys * values;
    float *scratch = job->scratch + omp_get_thread_num() * job->scratch_size;
    Work work;
    take_buffers(&work, job, &scratch);
    /* Depth first, one state for each depth holds those of all the ancestors. */
    float *result = take(&scratch, CHUNK * values), *states = scratch;
    for (int64_t n = 0; n < count; n++) {
        Chunk chunk = chunks[n];
        float *state = chunk.parent < 0 ? NULL : states + chunks[chunk.parent].depth * area;
        read_keys(&work, job, chunk, head);
        read_queries(&work, job, chunk, head);
        solve(&work, job, chunk, head, state, result);
        if (state) {
            scale_rows(work.q, work.q, work.since_start, chunk.count, keys);
            product(result, work.q, keys, 1, state, chunk.count, keys, values, 0);
        }
        product(result, work.qk, work.rows, 1, work.updates, chunk.count, chunk.count, values,
                state != NULL);
        for (int64_t i = 0; i < chunk.count; i++)
            scale_row(output + ((chunk.first + i) * job->heads + head) * values,
                      result + i * values, 1, values);
        if (!chunk.is_leaf) advance(&work, job, chunk, state, states + chunk.depth * area);
    }
}

/* `output` is [tokens][heads][value_size]. */
void delta_rule_forward(const Job *job, float *output) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(job->threads)
    for (int64_t tree = 0; tree < job->tree_count; tree++)
        for (int64_t head = 0; head < job->heads; head++) {
            int64_t first = job->trees[2 * tree], end = job->trees[2 * tree + 1];
            unsigned control = _mm_getcsr();
            _mm_setcsr(control | FLUSH_DENORMALS);
            forward_tree(job, job->chunks + first, end - first, head, output);
            _mm_setcsr(control);
        }
}
