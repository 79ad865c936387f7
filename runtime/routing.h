/* How the back ends on the host choose a mixture's experts, and join their results. */
#pragma once

#include "runtime/host.h"

/* Chooses a token's experts from the router's logits, the most preferred first and then by number.
 * A NaN logit gives NaN weights, and experts that exist. */
void rq_route_token(const rq_mixture_sizes *sizes, const rq_mixture *weights, const float *logits,
                    rq_route *routes);

/* Sorts a batch's routes by expert. Expert e's are order[starts[e]] to order[starts[e + 1] - 1]. */
void rq_group_routes(const rq_route *routes, size_t count, size_t experts, uint32_t *starts,
                     uint32_t *order);

/* An expert's block, of these three matrices. */
rq_feed_forward rq_expert_block(const rq_architecture *a, const rq_mixture *weights, size_t expert,
                                const rq_matrix *gate, const rq_matrix *up, const rq_matrix *down);

/* Adds to a token's stream what a mixture beside a dense block gives. The two results are spent. */
void rq_join_branches(const rq_architecture *a, const rq_mixture *weights, float *stream,
                      float *routed, float *dense);
